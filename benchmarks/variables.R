# Fits one R peer to train.csv, whose target is y, and writes its times and its predictions for test.csv.
# variables.py writes the inputs, with missing numbers imputed, and reads the result.
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
peer <- arguments[2]
family <- arguments[3]
suppressMessages(library(peer, character.only = TRUE))

rows <- rbind(read.csv("train.csv"), test <- read.csv("test.csv"))
rows[] <- lapply(rows, function(column) if (is.character(column)) factor(column) else column)
is_train <- seq_len(nrow(rows)) <= nrow(rows) - nrow(test)
variables <- setdiff(names(rows), "y")

fit_glmnet <- function() {
  X <- Matrix::sparse.model.matrix(y ~ ., rows)[, -1]
  model <- cv.glmnet(X[is_train, ], rows$y[is_train], family = family, alpha = 0.5, nfolds = 5)
  predict(model, X[!is_train, ], s = "lambda.min")
}

# Factors are random effects, which is mgcv's ridge penalty. Unpenalised, their rare levels ruin the predictions.
fit_mgcv <- function() {
  describe <- function(name) {
    column <- rows[is_train, name]
    if (is.factor(column)) return(sprintf("s(%s, bs = 're')", name))
    if (length(unique(column)) < 10) name else sprintf("s(%s, bs = 'cr', k = 8)", name)
  }
  formula <- reformulate(sapply(variables, describe), "y")
  model <- bam(formula, get(family)(), rows[is_train, ], discrete = TRUE, drop.unused.levels = FALSE)
  predict(model, rows[!is_train, ])
}

fit_smurf <- function() {
  for (name in c("year", "size", "rooms")) rows[[name]] <- factor(rows[[name]])
  penalized <- c(sprintf("p(%s, pen = 'flasso')", c("year", "size", "rooms")), "p(area, pen = 'gflasso')")
  formula <- reformulate(c(penalized, setdiff(variables, c("year", "size", "rooms", "area"))), "y")
  control <- list(k = 5, ncores = 1)
  model <- glmsmurf(formula, gaussian(), rows[is_train, ], lambda = "cv.mse", pen.weights = "glm.stand", control = control)
  predict(model, rows[!is_train, ])
}

set.seed(0)
times <- system.time(predictions <- get(paste0("fit_", peer))())
writeBin(c(times[["elapsed"]], times[["user.self"]] + times[["sys.self"]], as.numeric(predictions)), "result")
