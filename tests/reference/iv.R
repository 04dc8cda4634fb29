# Makes iv.json, with the data that it uses:  Rscript tests/reference/iv.R tests/reference/iv.json
suppressPackageStartupMessages({library(AER); library(fixest); library(jsonlite)})
set.seed(1)
n <- 120
d <- data.frame(firm = rep(1:20, each = 6), year = rep(1:6, 20), g = sample(c("a", "b", "c"), n, TRUE),
                x = rnorm(n), z1 = rnorm(n), z2 = rnorm(n), z3 = rnorm(n), w = runif(n, 0.5, 2))
u <- rnorm(n) * (1 + abs(d$z1) / 2) + rnorm(20)[d$firm]
d$e1 <- 2 * d$z1 + d$z2 + d$x + u / 2 + rnorm(n)
d$e2 <- 2 * d$z3 - d$z2 - u / 2 + rnorm(n)
d$y <- 1 + d$e1 - d$e2 + d$x + (d$g == "b") + u
numeric <- sapply(d, is.numeric)
d[numeric] <- round(d[numeric], 3)
errors <- function(v) unname(sqrt(diag(v)))

sandwiches <- list(
  nonrobust = NULL, HC0 = function(m) vcovHC(m, "HC0"), HC1 = function(m) vcovHC(m, "HC1"),
  HC2 = function(m) vcovHC(m, "HC2"), HC3 = function(m) vcovHC(m, "HC3"),
  cluster = function(m) vcovCL(m, d$firm, type = "HC1"),
  HAC = function(m) NeweyWest(m, 3, prewhite = FALSE))
aer <- function(formula, weighted = FALSE) {
  m <- if (weighted) ivreg(as.formula(formula), data = d, weights = w) else ivreg(as.formula(formula), data = d)
  # AER leaves the weights out of its hat values.
  kinds <- if (weighted) sandwiches[c("nonrobust", "HC0", "HC1", "cluster")] else sandwiches
  under <- lapply(kinds, function(v) {
    s <- summary(m, vcov. = v, diagnostics = TRUE)
    list(se = unname(s$coefficients[, 2]), tests = unname(s$diagnostics[, 3]), f = s$waldtest[1])
  })
  list(formula = formula, weighted = weighted, coef = unname(coef(m)), r2 = summary(m)$r.squared, under = under)
}
fixed <- function(formula, weighted = FALSE) {
  m <- feols(as.formula(formula), d, weights = if (weighted) ~w, fixef.tol = 1e-11)
  under <- lapply(list(nonrobust = "iid", HC1 = "hetero", cluster = ~firm), function(v) {
    s <- summary(m, vcov = v)
    list(se = as.list(se(s)), first = unname(sapply(fitstat(s, "ivwald1"), function(test) test$stat)))
  })
  list(formula = formula, weighted = weighted, coef = as.list(coef(m)), under = under,
       first_stage = lapply(m$iv_first_stage, function(stage) as.list(coef(stage))),
       fitted = unname(d$y - resid(m))[1:5])
}

# Two-step GMM, from the textbook's formula.
X <- model.matrix(~ x + e1, d); Z <- model.matrix(~ x + z1 + z2, d)
scores <- Z * resid(ivreg(y ~ x + e1 | x + z1 + z2, data = d))
hansen <- function(S) {
  W <- solve(S); A <- crossprod(Z, X); b <- solve(t(A) %*% W %*% A, t(A) %*% W %*% crossprod(Z, d$y))
  g <- crossprod(Z, d$y - X %*% b)
  drop(t(g) %*% W %*% g)
}

write_json(list(
  data = d,
  aer = list(one = aer("y ~ x + e1 | x + z1 + z2"), two = aer("y ~ g + e1 + e2 | g + z1 + z2 + z3"),
             interaction = aer("y ~ x + e1 + x:e1 | x + z1 + x:z1"),
             weighted = aer("y ~ x + e1 + e2 | x + z1 + z2 + z3", TRUE)),
  fixest = list(one_factor = fixed("y ~ x | firm | e1 ~ z1 + z2"),
                two_factors = fixed("y ~ x + g | firm + year | e1 + e2 ~ z1 + z2 + z3", TRUE)),
  hansen = list(HC1 = hansen(crossprod(scores)), cluster = hansen(crossprod(rowsum(scores, d$firm))))
), commandArgs(TRUE)[1], digits = 13, auto_unbox = TRUE, dataframe = "columns")
