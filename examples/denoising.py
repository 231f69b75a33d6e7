"""Denoises a simulated signal and an image with missing pixels. Each strength is tuned by leaving points out.

Writes denoised_signal.png and denoised_image.png.
"""

import numpy as np

import regdsl as rd

rng = np.random.default_rng(0)
signal = np.interp(np.arange(300), [0, 80, 150, 299], [0, 3, 1, 2])
rows, columns = np.indices((24, 32))
image = (np.hypot(rows - 11, columns - 10) < 7) - 0.7 * ((rows > 6) & (columns > 21))
is_missing = rng.random(image.shape) < 0.1

cases = {
    "signal": ("compress(diff(order=2), l1)", signal, signal + 0.4 * rng.standard_normal(signal.shape)),
    "image": ("total_variation", image, np.where(is_missing, np.nan, image + 0.3 * rng.standard_normal(image.shape))),
}
for name, (term, truth, noisy) in cases.items():
    fit = rd.denoise(rd.parse(f"loss squared\npenalty {term}"), noisy)
    before, after = (np.sqrt(np.nanmean((values - truth) ** 2)) for values in (noisy, fit.structure["denoised"]))
    print(f"{name:7} root mean squared error {before:.3f} before, {after:.3f} after")
    fit.plot().savefig(f"denoised_{name}.png")
