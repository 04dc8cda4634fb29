# Paths and cross-validation of the elastic net, from glmnet, on data that is stored beside them.
suppressMessages({library(glmnet); library(jsonlite)})
set.seed(1)
simulate <- function(n, p) {
  x <- round((matrix(rnorm(n * p), n) + rnorm(n) / 2) %*% diag(rep_len(c(1, 10, 0.2), p)) + 3, 2)
  colnames(x) <- paste0("x", 1:p)
  eta <- drop(scale(x[, 1:3]) %*% c(0.8, -0.5, 0.3))
  data.frame(
    x, gaussian = round(5 + 3 * eta + 2 * rnorm(n), 2), binomial = rbinom(n, 1, plogis(eta)),
    poisson = rpois(n, exp(0.5 + eta / 2)), w = round(runif(n, 0.5, 2), 2),
    shift = round(rnorm(n) / 4, 2), fold = sample(rep_len(1:5, n))
  )
}
data <- list(tall = simulate(83, 7), wide = simulate(32, 60))
glmnet.control(thresh = 1e-18, maxit = 1e8, mxit = 1000, epsnr = 1e-12)

case <- function(shape, family, alpha, crossed = FALSE, intercept = TRUE) {
  d <- data[[shape]]
  x <- as.matrix(d[grep("^x", names(d))])
  arguments <- list(x, d[[family]], family = family, alpha = alpha, intercept = intercept)
  # In a ridge GLM with an unpenalised column, glmnet starts from another penalty than the score's.
  free <- if (crossed && (alpha > 0 || family == "gaussian")) "x2" else character()
  if (crossed) {
    factors <- as.numeric(!colnames(x) %in% free)
    arguments <- c(arguments, list(weights = d$w, offset = d$shift, penalty.factor = factors))
  }
  path <- do.call(glmnet, arguments)
  # Given the penalties, each fold is fitted at those, and not interpolated between its own.
  cv <- do.call(cv.glmnet, c(arguments, list(lambda = path$lambda, foldid = d$fold)))
  some <- unique(round(seq(2, length(path$lambda), length.out = 6)))
  list(
    shape = shape, family = family, l1_ratio = alpha, crossed = crossed, intercept = intercept,
    free = I(free), length = length(path$lambda), at = some - 1, penalty = path$lambda[some],
    explained = path$dev.ratio[some], cv_error = cv$cvm[some], cv_se = cv$cvsd[some],
    best = cv$lambda.min, within_1se = cv$lambda.1se,
    params = drop(as.matrix(coef(cv, s = "lambda.min")))
  )
}
cases <- list()
for (family in c("gaussian", "binomial", "poisson")) {
  for (alpha in c(1, 0.4, 0)) {
    cases <- c(cases, list(case("tall", family, alpha), case("wide", family, alpha, TRUE)))
  }
  cases <- c(cases, list(case("tall", family, 1, TRUE), case("tall", family, 0.4, FALSE, FALSE)))
}
write_json(list(data = data, cases = cases), "penalized.json", digits = I(10), auto_unbox = TRUE, dataframe = "columns")
