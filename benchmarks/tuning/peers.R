# Cross-validates with glmnet, or with grpreg if there are groups. contenders.py writes the inputs and reads the result.
suppressMessages({
  library(Matrix)
  library(glmnet)
  library(grpreg)
})
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
family <- arguments[2]
fold_count <- as.integer(arguments[5])

read_vector <- function(name) readBin(name, "double", file.size(name) / 8)
read_matrix <- function(name) {
  values <- read_vector(name)
  entries <- matrix(values[-(1:2)], ncol = 3)
  X <- sparseMatrix(entries[, 1] + 1, entries[, 2] + 1, x = entries[, 3], dims = values[1:2])
  if (as.logical(arguments[4])) X else as.matrix(X)
}

X <- read_matrix("X")
y <- read_vector("y")
if (family == "cox") y <- survival::Surv(y[c(TRUE, FALSE)], y[c(FALSE, TRUE)])
groups <- if (file.exists("groups")) read_vector("groups") + 1
fit <- function() {
  set.seed(0)
  if (is.null(groups)) {
    cv.glmnet(X, y, family = family, alpha = as.numeric(arguments[3]), nfolds = fold_count)
  } else {
    cv.grpreg(X, y, group = groups, nfolds = fold_count)
  }
}
seconds <- system.time(model <- fit())[["elapsed"]]
if (seconds < 5) seconds <- min(seconds, system.time(fit())[["elapsed"]])
type <- if (family %in% c("gaussian", "cox")) "response" else "class"
predictions <- predict(model, read_matrix("X_test"), s = "lambda.min", type = type)
writeBin(c(seconds, as.numeric(predictions)), "result")
