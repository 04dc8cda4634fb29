# Differences of slopes and ratios of means, from emmeans and marginaleffects.
# Run in this folder: Rscript effect_contrasts.R
library(marginaleffects)
library(emmeans)
library(survival)
row <- 0:239
wave <- function(k) sin(k * (row + 1)^2)
d <- data.frame(x = wave(1), z = wave(2))
d$g <- factor(c("a", "b", "c")[1 + (wave(4) > -0.6) + (wave(4) > 0.5)])
signal <- d$x * (1 + (d$g == "b")) + 0.4 * (d$g == "c") + 0.3 * d$z
d$y <- exp(signal / 2 + wave(6))
d$b <- as.numeric(signal + 2 * wave(6) > 0.5)
d$n <- floor(3 * d$y)
d$e <- as.numeric(wave(7) > -0.7)

# Estimate, error, lower end, upper end and p-value.
grid <- function(e, ...) {
  s <- summary(e, infer = TRUE, ...)
  unname(cbind(s[[attr(s, "estName")]], s$SE, as.matrix(s[attr(s, "clNames")]), s$p.value))
}
ratios <- function(m) grid(pairs(emmeans(m, "g")), type = "response")
tight <- glm.control(epsilon = 1e-14)
logit <- glm(b ~ x * g + z, binomial, d, control = tight)
probit <- glm(b ~ x * g + z, binomial("probit"), d, control = tight)
linear <- lm(y ~ x * g + z, d)
curved <- glm(b ~ splines::ns(x, 3) + g, binomial, d, control = tight)
cox <- coxph(Surv(y, e) ~ splines::ns(x, 3) + g, d)
against <- function(m) {
  means <- emmeans(m, "x", at = list(x = c(0.2, -0.5, 0.5)), data = d)
  grid(contrast(means, "trt.vs.ctrl", adjust = "none"), type = "response")[, c(1, 3, 4)]
}
slopes <- avg_slopes(logit, variables = "x", by = "g", eps = 1e-4, numderiv = "richardson",
                     hypothesis = cbind(c(1, -1, 0), c(1, 0, -1), c(0, 1, -1)))
risks <- avg_comparisons(logit, variables = "g", comparison = "lnratioavg", numderiv = "richardson")
jsonlite::write_json(list(
  trends = grid(pairs(emtrends(linear, "g", "x"))),
  slopes = cbind(slopes$estimate, slopes$std.error),
  logit = ratios(logit),
  poisson = ratios(glm(n ~ x * g + z, poisson, d, control = tight)),
  log10 = ratios(lm(log10(y) ~ x * g + z, d)),
  linear = grid(pairs(regrid(emmeans(linear, "g"), "log")), type = "response"),
  probit = grid(pairs(regrid(emmeans(probit, "g"), "log")), type = "response"),
  risks = exp(cbind(risks$estimate, risks$conf.low, risks$conf.high)),
  odds_curve = against(curved),
  hazard_curve = against(cox)
), "effect_contrasts.json", digits = NA)
