# Makes gee.json, geepack's fits, and the rows that they were made from:
#   Rscript tests/reference/gee.R tests/reference/gee.json
suppressPackageStartupMessages({ library(geepack); library(jsonlite) })
set.seed(3)
d <- data.frame(id = rep(1:70, each = 4), t = rep(1:4, 70), arm = rep(0:1, each = 140))
shared <- rep(rnorm(70, sd = 0.7), each = 4)
d <- transform(d, x = round(rnorm(280), 2), w = round(runif(280, 1, 3), 1))
eta <- 0.4 * d$x + 0.5 * d$arm + shared
d <- transform(d, y = round(eta + rnorm(280), 2), b = rbinom(280, 1, plogis(eta)), k = rpois(280, exp(eta)))
d <- d[runif(280) > 0.15, ]
tight <- geese.control(epsilon = 1e-12, maxit = 100)
fit <- function(m) list(coef = unname(coef(m)), se = unname(sqrt(diag(vcov(m)))), alpha = unname(m$geese$alpha))
by_structure <- function(formula, family) sapply(c("independence", "exchangeable", "ar1"), simplify = FALSE,
  function(structure) {
    environment(formula) <- environment()
    fit(geeglm(formula, family, d, id = id, waves = t, corstr = structure, control = tight))
  })
out <- list(
  data = d,
  fits = list(
    gaussian = by_structure(y ~ x + arm, gaussian), binomial = by_structure(b ~ x + arm, binomial),
    poisson = by_structure(k ~ x + arm, poisson)),
  weighted = fit(geeglm(y ~ x + arm, gaussian, d, weights = w, id = id, corstr = "exchangeable", control = tight)))
rownames(out$data) <- NULL
write_json(out, commandArgs(TRUE)[1], digits = 12, auto_unbox = TRUE, dataframe = "columns")
