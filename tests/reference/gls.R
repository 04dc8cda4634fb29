# Residual correlations and variance functions, by nlme, and an MMRM, by mmrm and emmeans.
# Run from this folder: Rscript gls.R
library(nlme)
library(mmrm)
library(emmeans)
set.seed(1)

d <- expand.grid(t = 1:5, id = 1:48)
d$site <- (d$id - 1) %/% 4
d$arm <- ifelse(d$id %% 2 == 0, "drug", "placebo")
d$x <- round(runif(nrow(d), 1, 4), 2)
d$day <- round(7 * d$t + runif(nrow(d), -3, 3), 1)
d$east <- round(runif(nrow(d), 0, 5), 2)
d$north <- round(runif(nrow(d), 0, 5), 2)
d$w <- round(runif(nrow(d), 0.5, 2), 2)
serial <- c(replicate(48, arima.sim(list(ar = 0.6), 5)))
d$y <- 10 + 2 * d$x + 0.3 * d$t * (d$arm == "drug") + rnorm(12)[d$site + 1] + rnorm(48)[d$id] +
  rnorm(48, sd = 0.5)[d$id] * d$x + serial * (0.6 + 0.2 * d$x)
field <- c(sapply(0:11, function(s) {
  t(chol(exp(-as.matrix(dist(d[d$site == s, c("east", "north")])) / 2))) %*% rnorm(20)
}))
d$z <- round(d$x + field + rnorm(nrow(d), sd = 0.4), 3)
d$y <- round(d$y, 3)
d <- d[runif(nrow(d)) > 0.05 * d$t, ]

tight <- list(tolerance = 1e-8, maxIter = 200, msMaxIter = 500)
lme_control <- do.call(lmeControl, c(tight, msMaxEval = 2000))
f <- y ~ x + arm
by_gls <- function(..., model = f) gls(model, d, ..., control = do.call(glsControl, tight))
by_lme <- function(random, ...) lme(f, d, random, ..., control = lme_control)
spatial <- function(structure, ...) {
  by_gls(structure(..., form = ~ east + north | site), model = z ~ x + arm)
}
fits <- list(
  plain = by_gls(),
  ar1 = by_gls(corAR1(form = ~ t | id)),
  ar1_ml = by_gls(corAR1(form = ~ t | id), method = "ML"),
  ar1_order = by_gls(corAR1()),
  ar1_days = by_gls(corCAR1(0.9, form = ~ day | id)),
  ar1_weights = by_gls(corAR1(form = ~ t | id), weights = varFixed(~ I(1 / w))),
  arma = by_gls(corARMA(c(0.7, 0.1), form = ~ t | id, p = 1, q = 1)),
  ar2 = by_gls(corARMA(c(0.5, 0.2), form = ~ t | id, p = 2)),
  ma2 = by_gls(corARMA(form = ~ t | id, q = 2)),
  cs = by_gls(corCompSymm(form = ~ 1 | id), weights = varIdent(form = ~ 1 | arm)),
  unstructured = by_gls(corSymm(form = ~ t | id)),
  exp = spatial(corExp, c(2, 0.1), nugget = TRUE),
  gauss = spatial(corGaus, c(2, 0.1), nugget = TRUE),
  spherical = spatial(corSpher, c(3, 0.1), nugget = TRUE),
  exp_plain = spatial(corExp, 1),
  power = by_gls(weights = varPower(form = ~x)),
  exponential = by_gls(corAR1(form = ~ t | id), weights = varExp(form = ~x)),
  fitted = by_gls(corAR1(form = ~ t | id), weights = varPower()),
  mixed = by_lme(~ 1 | site / id, correlation = corAR1(form = ~t), weights = varPower(form = ~x)),
  mixed_slope = by_lme(~ x | id, correlation = corExp(form = ~day), method = "ML"),
  mixed_fitted = by_lme(~ 1 | id, weights = varExp())
)
describe <- function(fit) {
  natural <- function(part) if (!is.null(part)) coef(part, unconstrained = FALSE)
  list(
    coef = coef(summary(fit))[, 1],
    se = sqrt(diag(vcov(fit))), llf = c(logLik(fit)), aic = AIC(fit), sigma = fit$sigma,
    correlation = c(numeric(), natural(fit$modelStruct$corStruct)),
    variance = c(numeric(), natural(fit$modelStruct$varStruct)),
    pearson = c(resid(fit, type = "pearson"))[1:12],
    normalized = c(resid(fit, type = "normalized"))[1:12]
  )
}
found <- lapply(fits, describe)

trial <- transform(d, visit = factor(t), id = factor(id), arm = factor(arm))
by_mmrm <- function(...) {
  mmrm(y ~ x + arm * visit + us(visit | id), trial, ..., optimizer = "nlminb",
       optimizer_control = list(rel.tol = 1e-10))
}
fit <- by_mmrm()
grid <- emmeans(fit, ~ arm | visit)
joint <- df_md(fit, diag(11)[8:11, ])
mmrm <- list(
  table = unname(coef(summary(fit))[, 1:3]), llf = c(logLik(fit)), cov = unname(VarCorr(fit)),
  means = as.data.frame(grid), contrasts = as.data.frame(pairs(grid)), joint = joint,
  empirical = sqrt(diag(vcov(by_mmrm(vcov = "Empirical"))))
)
levels <- predict(fits$mixed, d[1:6, ], level = 0:2)[, 3:5]
jsonlite::write_json(
  list(data = d, fits = found, mmrm = mmrm, levels = levels), "gls.json",
  digits = 10, dataframe = "columns"
)
