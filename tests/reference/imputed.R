# Reference values for pooled fits: Rscript tests/reference/imputed.R, from the project's root.
suppressMessages({
  library(jsonlite); library(mice); library(survey); library(sandwich); library(splines)
  library(survival); library(emmeans); library(marginaleffects)
})
set.seed(1)
n <- 120
d <- data.frame(x = round(rnorm(n, 50, 8), 1), z = round(rnorm(n), 2),
                g = factor(sample(c("a", "b", "c"), n, TRUE)), w = round(runif(n, 1, 4), 1),
                unit = rep(1:24, each = 5), stratum = rep(1:4, each = 30))
d$y <- round(0.1 * d$x + d$z + (d$g == "b") + rnorm(n), 2)
d$b <- as.integer(d$y + rnorm(n, 0, 2) > 5.3)
d$t <- round(rexp(n, exp(0.5 * d$z)), 3) + 0.001
for (name in c("x", "g", "y")) d[runif(n) < 0.2, name] <- NA
sets <- complete(mice(d, m = 5, seed = 1, printFlag = FALSE), "all")

fits <- function(fit) as.mira(lapply(sets, fit))
table_of <- function(fits, ...) {
  p <- pool(fits, ...)$pooled
  list(names = as.character(p$term), table = cbind(p$estimate, sqrt(p$t), p$df, p$fmi))
}
# Rubin's rules for any estimates, given each set's values and variances.
scalars <- function(each, dfcom) {
  q <- sapply(each, `[[`, 1); u <- sapply(each, `[[`, 2)
  t(sapply(seq_len(nrow(q)), function(i) {
    p <- pool.scalar(q[i, ], u[i, ], n = dfcom + 1, k = 1)
    c(p$qbar, sqrt(p$t), p$df)
  }))
}
d1 <- function(big, small) unname(D1(big, small)$result[1, 1:4])

linear <- fits(function(s) lm(y ~ x + z + g, s))
logit <- fits(function(s) glm(b ~ x + z + g, binomial, s, control = list(epsilon = 1e-14)))
knots <- attributes(ns(sets[[1]]$x, 3))
summed <- function(s) lm(y ~ z * g, s, contrasts = list(g = "contr.sum"))
coefs <- sapply(sets, function(s) coef(summed(s)))
covs <- simplify2array(lapply(sets, function(s) vcov(summed(s))))
type3 <- mitml::testConstraints(qhat = coefs, uhat = covs, constraints = "z", df.com = 114)$test
grid <- summary(emmeans(logit, "g", data = do.call(rbind, sets)))
new <- data.frame(x = c(40, 60), z = c(0, 1), g = c("a", "c"))

write_json(list(
  sets = unname(lapply(sets, as.list)),
  linear = table_of(linear),
  logit = table_of(logit),
  spline = table_of(fits(function(s)
    lm(y ~ ns(x, knots = knots$knots, Boundary.knots = knots$Boundary.knots), s))),
  cox = table_of(fits(function(s) coxph(Surv(t, b) ~ x + z + g, s)), dfcom = n - 4),
  d1 = list(
    linear = d1(linear, fits(function(s) lm(y ~ x + z, s))),
    logit = d1(logit, fits(function(s) glm(b ~ x + z, binomial, s))),
    overall = d1(linear, fits(function(s) lm(y ~ 1, s))),
    type3 = unname(type3[1, 1:4])
  ),
  clustered = scalars(lapply(linear$analyses, function(f)
    list(coef(f), diag(vcovCL(f, d$unit)))), 23),
  survey = scalars(lapply(sets, function(s) {
    design <- svydesign(~unit, strata = ~stratum, weights = ~w, data = s)
    f <- svyglm(y ~ x + z + g, subset(design, x > 40))
    list(coef(f), diag(vcov(f)))
  }), 24 - 4 + 1 - 5),  # svyglm's residual df
  slopes = scalars(Map(function(f, s) {
    e <- avg_slopes(f, newdata = s, numderiv = "richardson")
    list(e$estimate, e$std.error^2)
  }, logit$analyses, sets), n - 5),
  standardised = scalars(Map(function(f, s) {
    rows <- lapply(levels(s$g), function(level) {
      s$g[] <- level
      colMeans(model.matrix(~ x + z + g, s))
    })
    rows <- do.call(rbind, rows)
    list(drop(rows %*% coef(f)), diag(rows %*% vcov(f) %*% t(rows)))
  }, linear$analyses, sets), n - 5),
  grid = cbind(grid$emmean, grid$SE),
  predictions = scalars(lapply(linear$analyses, function(f) {
    p <- predict(f, new, se.fit = TRUE)
    list(p$fit, p$se.fit^2)
  }), n - 5)
), "tests/reference/imputed.json", digits = NA, auto_unbox = TRUE)
