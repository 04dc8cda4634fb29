# Makes sampling.json, the fits with sampling weights, and the rows that they were made from:
#   Rscript tests/reference/sampling.R tests/reference/sampling.json
suppressPackageStartupMessages({
  library(survey); library(survival); library(jsonlite)
})
set.seed(1)
n <- 150
d <- data.frame(x = round(rnorm(n), 3), g = sample(c("a", "b", "c"), n, TRUE))
eta <- 0.5 * d$x + 0.4 * (d$g == "b")
d <- transform(d,
  w = round(1000 * exp(0.5 * rnorm(n))), y = round(eta + rnorm(n), 3),
  b = rbinom(n, 1, plogis(eta)), k = rpois(n, exp(eta)), o = findInterval(eta + rlogis(n), c(-0.5, 1)),
  t = ceiling(20 * rexp(n, exp(eta))), e = rbinom(n, 1, 0.8))
design <- svydesign(ids = ~1, weights = ~w, data = d)
tight <- list(epsilon = 1e-14, maxit = 100)
fit <- function(m) list(coef = unname(coef(m)), se = unname(sqrt(diag(vcov(m)))))
general <- function(formula, family) {
  m <- svyglm(formula, design, family = family, control = tight)
  test <- regTermTest(m, ~g)
  c(fit(m), list(p = unname(summary(m)$coefficients[, 4]), g = c(test$Ftest, test$p)))
}
survival <- function(m) list(coef = unname(c(coef(m), log(m$scale))), se = unname(sqrt(diag(m$var))))
logit <- svyglm(b ~ x + g, design, family = quasibinomial(), control = tight)
out <- list(
  data = d,
  fits = list(
    ols = general(y ~ x + g, gaussian()),
    logit = general(b ~ x + g, quasibinomial()),
    probit = general(b ~ x + g, quasibinomial("probit")),
    poisson = general(k ~ x + g, quasipoisson()),
    gamma = general(t ~ x + g, Gamma("log")),
    coxph = fit(svycoxph(Surv(t, e) ~ x + g, design)),
    ordinal = fit(svyolr(factor(o) ~ x + g, design, control = list(reltol = 1e-15, maxit = 1000))),
    survreg = survival(svysurvreg(Surv(t, e) ~ x + g, design)),
    tobit = survival(svysurvreg(Surv(pmax(y, 0), y > 0, type = "left") ~ x + g, design, dist = "gaussian"))),
  slope = weighted.mean(coef(logit)[["x"]] * dlogis(logit$linear.predictors), d$w))
writeLines(toJSON(out, digits = NA, auto_unbox = TRUE, dataframe = "columns"), commandArgs(TRUE)[1])
