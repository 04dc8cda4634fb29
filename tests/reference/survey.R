# Makes survey.json, the fits to complex surveys, and the rows that they were made from:
#   Rscript tests/reference/survey.R tests/reference/survey.json
suppressPackageStartupMessages({
  library(survey); library(survival); library(jsonlite)
})
set.seed(2)
n <- 384
# 16 strata of two units, whose labels repeat.
d <- data.frame(stratum = rep(1:16, each = 24), psu = rep(rep(1:2, each = 12), 16))
shared <- rep(rnorm(32, sd = 0.4), each = 12)
d <- transform(d, x = round(rnorm(n), 2), h = sample(c("a", "b", "c"), n, TRUE))
eta <- 0.5 * d$x + 0.4 * (d$h == "b") + shared
d <- transform(d,
  w = round(100 * exp(0.3 * rnorm(n))), y = round(eta + rnorm(n), 2),
  b = rbinom(n, 1, plogis(eta)), k = rpois(n, exp(eta)), o = findInterval(eta + rlogis(n), c(-0.5, 1)),
  t = ceiling(20 * rexp(n, exp(eta))), e = rbinom(n, 1, 0.8), units = 3 + stratum, people = 30 + 10 * stratum,
  # The domain lacks one whole stratum, and one unit of three others.
  inside = x > -1 & stratum != 16 & !(stratum <= 3 & psu == 1),
  z = ifelse(runif(n) < 0.1 | (stratum == 5 & psu == 2), NA, round(rnorm(n), 2)),
  split = ifelse(stratum == 1 & psu == 2, 17, stratum))
tight <- list(epsilon = 1e-14, maxit = 100)
fit <- function(m) list(coef = unname(coef(m)), se = unname(sqrt(diag(vcov(m)))))
general <- function(design, formula = b ~ x + h, family = quasibinomial()) {
  m <- svyglm(formula, design, family = family, control = tight)
  test <- regTermTest(m, ~h)
  c(fit(m), list(p = unname(summary(m)$coefficients[, 4]), h = c(test$Ftest, test$p)))
}
make <- function(ids = ~psu, strata = ~stratum, weights = ~w, ...) {
  suppressWarnings(svydesign(ids = ids, strata = strata, weights = weights, data = d, nest = TRUE, ...))
}
full <- make()
designs <- list(
  full = full, fpc = make(fpc = ~units), fraction = make(fpc = ~I(2 / units)), equal = make(weights = NULL),
  strata = make(~1), strata_fpc = make(~1, fpc = ~people), weights = make(~1, NULL),
  clusters = make(~interaction(stratum, psu), NULL))
three <- function(design) list(
  all = general(design), domain = general(subset(design, inside)), gaps = general(design, b ~ z + h))
lonely <- function(way) {
  options(survey.lonely.psu = way)
  general(make(strata = ~split))
}
replicated <- list(
  JKn = as.svrepdesign(full, "JKn"), JK1 = as.svrepdesign(designs$clusters, "JK1"),
  BRR = as.svrepdesign(full, "BRR"), Fay = as.svrepdesign(full, "Fay", fay.rho = 0.3),
  bootstrap = as.svrepdesign(full, "subbootstrap", replicates = 24))
multipliers <- lapply(replicated, function(r) round(weights(r, "replication"), 6))
multipliers[c("successive-difference", "ACS")] <- list(multipliers$Fay)
multipliers$JK2 <- multipliers$JKn[, c(TRUE, FALSE)]
replicates <- sapply(names(multipliers), simplify = FALSE, function(type) suppressMessages(suppressWarnings(
  svrepdesign(data = d, weights = ~w, repweights = multipliers[[type]] * d$w, type = type,
    rho = if (type == "Fay") 0.3, rscales = if (type == "JKn") rep(0.5, 32), scale = if (type == "JKn") 1))))
means <- svyby(~y, ~h, full, svymean)
weibull <- svysurvreg(Surv(t, e) ~ x + h, full)
margins <- function(design, levels = factor(c("a", "b", "c"))) {
  design <- update(design, h = factor(h))
  m <- svypredmeans(svyglm(b ~ x, design, family = quasibinomial(), control = tight), ~h, levels)
  c(fit(m), list(difference = unname(SE(svycontrast(m, c(1, -1, 0)))[1])))
}
# The derivatives of a Kaplan-Meier curve by the rows' weights, as a total under the design.
curve <- function(design) {
  km <- survfit(Surv(t, e) ~ 1, subset(d, h == "a" & inside), weights = w)
  u <- matrix(0, n, 3)
  u[d$h == "a" & d$inside, ] <- residuals(km, times = c(5, 15, 30), weighted = FALSE)
  list(survival = summary(km, times = c(5, 15, 30))$surv, se = unname(SE(svytotal(u, design))))
}
out <- list(
  data = d,
  designs = lapply(designs, three),
  lonely = sapply(c("adjust", "average", "certainty"), lonely, simplify = FALSE),
  # The rows of a unit share their multipliers.
  multipliers = lapply(multipliers, function(m) unname(m[seq(1, n, 12), ])),
  replicates = lapply(replicates, three),
  models = list(
    ols = general(full, y ~ x + h, gaussian()), poisson = general(full, k ~ x + h, quasipoisson()),
    cox = fit(svycoxph(Surv(t, e) ~ x + h, full)),
    cox_domain = fit(svycoxph(Surv(t, e) ~ x + h, subset(designs$strata_fpc, inside))),
    cox_fay = fit(svycoxph(Surv(t, e) ~ x + h, replicates$Fay)),
    ordinal = fit(svyolr(factor(o) ~ x + h, full, control = list(reltol = 1e-15))),
    weibull = list(coef = unname(coef(weibull)), se = unname(sqrt(diag(weibull$var)))[1:4])),
  margins = c(lapply(designs[c("full", "strata_fpc", "weights")], margins),
    list(domain = margins(subset(designs$fpc, inside)))),
  curves = lapply(designs[c("fpc", "strata_fpc", "clusters")], curve),
  means = list(coef = means$y, se = means$se))
write_json(out, commandArgs(TRUE)[1], digits = 12, auto_unbox = TRUE, dataframe = "columns", na = "null")
