# Prints the reference values for agreement.py, one model a line.
suppressMessages({
  library(glmnet)
  library(survival)
})
rows <- as.matrix(read.table(commandArgs(trailingOnly = TRUE)[1]))
years <- rows[, 1]
outcome <- Surv(years, rows[, 2])
weight <- rows[, 3]
shift <- rows[, 4]
X <- rows[, -(1:6)]
strength <- 0.02
survival_times <- c(2, 5, 10)

print_values <- function(name, values) cat(name, format(as.numeric(values), digits = 15), "\n")
glmnet.control(epsnr = 1e-14, mxitnr = 200)
fit_glmnet <- function(y, ...) glmnet(X, y, lambda = strength, standardize = FALSE, thresh = 1e-20, ...)$beta
fit_weighted <- function(y, family) fit_glmnet(y, family = family, weights = weight, offset = shift)

# A family with a log link, from its variance function and its unit deviance.
create_family <- function(variance, deviance) {
  family <- quasipoisson()
  family$variance <- variance
  family$dev.resids <- function(y, mu, wt) wt * deviance(y, mu)
  family
}
tweedie <- create_family(function(mu) mu^1.5, function(y, mu) 4 * (sqrt(y) - sqrt(mu))^2 / sqrt(mu))
negative_binomial <- create_family(
  function(mu) mu + mu^2 / 3,
  function(y, mu) 2 * (y * log(pmax(y, 1) / mu) - (y + 3) * log((y + 3) / (mu + 3)))
)

for (ties in c("efron", "breslow")) {
  print_values(paste0("coxph_", ties), coef(coxph(outcome ~ X + offset(shift), weights = weight, ties = ties)))
}
features <- as.data.frame(X)
model <- coxph(outcome ~ ., data = features, weights = weight)
print_values("survfit", summary(survfit(model, newdata = features[1:5, ]), times = survival_times)$surv)
print_values("glmnet_cox", fit_weighted(outcome, "cox"))
print_values("glmnet_elastic_net", fit_glmnet(rows[, 6], alpha = 0.3))
print_values("glmnet_gamma", fit_weighted(years, Gamma(link = "log")))
print_values("glmnet_tweedie", fit_weighted(years - 1, tweedie))
print_values("glmnet_negative_binomial", fit_weighted(years, negative_binomial))
print_values("glmnet_binomial", fit_weighted(cbind(1 - rows[, 5], rows[, 5]), "binomial"))
