# Additive models from mgcv, on one simulated table that is stored with them.
suppressMessages({library(mgcv); library(jsonlite)})
set.seed(4)
n <- 240
d <- data.frame(
  x = runif(n), z = rbeta(n, 2, 3), u = rexp(n), junk = rnorm(n), w = runif(n, 0.5, 2),
  g = factor(sample(c("a", "b", "c"), n, TRUE)), site = factor(sprintf("s%02d", sample(12, n, TRUE))),
  trials = sample(3:9, n, TRUE)
)
f <- with(d, sin(6 * x) + 2 * z^2 + 2 * x * z + (g == "b") * x + rnorm(12, 0, 0.4)[site] - 1)
d <- within(d, {
  y <- f + rnorm(n, 0, 0.6)
  event <- rbinom(n, 1, plogis(1.5 * f))
  wins <- rbinom(n, trials, plogis(f))
  count <- rnbinom(n, mu = w * exp(1 + f / 2), size = 3)
  size <- rgamma(n, 4, 4 / exp(f / 2))
  claim <- rTweedie(exp(f / 2), 1.5, 1)
  gappy <- replace(z, 1:30 * 3, NA)
})
d[] <- lapply(d, function(column) if (is.double(column)) signif(column, 4) else column)
new <- data.frame(
  x = c(0.2, 0.55, 1.05), z = c(0.3, 0.6, 0.5), u = c(0.4, 1, 2), junk = 0, w = 1, g = c("a", "b", "c"),
  site = "s03", gappy = 0.4
)

case <- function(formula, family = gaussian, method = "REML", select = FALSE, weighted = FALSE) {
  d$weight <- if (weighted) d$w else 1
  fit <- gam(
    as.formula(formula), family, d, weights = weight, method = method, select = select,
    control = list(epsilon = 1e-10, newton = list(conv.tol = 1e-9), mgcv.tol = 1e-10)
  )
  table <- summary(fit)
  predicted <- predict(fit, new, se.fit = TRUE)
  list(
    formula = formula, coef = unname(table$p.table[, 1]), se = unname(table$p.table[, 2]),
    edf = I(table$edf), ref_df = I(unname(table$s.table[, 2])), p = I(table$s.pv), scale = fit$sig2,
    deviance = deviance(fit), r2 = table$r.sq, explained = table$dev.expl, aic = fit$aic,
    linear = as.vector(predicted$fit), linear_se = as.vector(predicted$se.fit),
    sandwich = sqrt(vcov(fit, sandwich = TRUE)[1, 1])
  )
}
two <- function(response) paste(response, "~ g + s(x) + s(z)")
cases <- list(
  tp = case("y ~ g + s(x) + s(z) + s(u) + s(junk)"),
  ts = case('y ~ s(x, bs = "ts") + s(u, bs = "ts", k = 6)'),
  cr = case('y ~ s(x, bs = "cr", k = 12) + s(log(u), bs = "cr")'),
  cs = case('y ~ s(x, bs = "cs") + s(z, bs = "cs")'),
  cc = case('y ~ s(x, bs = "cc") + z'),
  re = case('y ~ s(x) + s(site, bs = "re") + s(site, z, bs = "re") + s(g, site, bs = "re")'),
  fx = case("y ~ s(x, k = 5, fx = TRUE) + s(z)"),
  by_factor = case("y ~ g + s(x, by = g)"),
  by_number = case("y ~ s(x) + s(x, by = z)"),
  surface = case("y ~ s(x, z)"),
  volume = case("y ~ s(x, z, w, k = 30)"),
  te = case("y ~ te(x, z, k = c(6, 4))"),
  te_tp = case('y ~ te(x, z, bs = c("tp", "cr"))'),
  ti = case("y ~ ti(x) + ti(z) + ti(x, z)"),
  nested = case("y ~ s(x) + s(z) + te(x, z)"),
  gaps = case('y ~ s(x) + s(gappy, bs = "cr")'),
  weighted = case(two("y"), weighted = TRUE),
  select = case("y ~ s(x) + s(z) + s(junk)", select = TRUE),
  gcv = case(two("y"), method = "GCV.Cp"),
  logit = case(two("event"), binomial),
  probit = case(two("cbind(wins, trials - wins)"), binomial("probit")),
  ubre = case(two("event"), binomial, "GCV.Cp"),
  poisson = case("count ~ s(x) + s(z) + offset(log(w))", poisson),
  quasipoisson = case(two("count"), quasipoisson),
  negative_binomial = case(two("count"), nb()),
  known_alpha = case(two("count"), negbin(2)),
  gamma = case(two("size"), Gamma("log")),
  gamma_gcv = case(two("size"), Gamma("log"), "GCV.Cp"),
  gamma_inverse = case(two("size"), Gamma),
  inverse_gaussian = case(two("size"), inverse.gaussian("log")),
  log_normal_mean = case(two("size"), gaussian("log")),
  tweedie = case(two("claim"), Tweedie(1.5, "log"))
)
write_json(list(data = d, new = new, cases = cases), "gam.json", digits = I(8), dataframe = "columns", na = "null", auto_unbox = TRUE)
