"""Newton systems and damped Newton steps."""
