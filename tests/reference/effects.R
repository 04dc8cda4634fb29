# Slopes from marginaleffects and means from emmeans. Run in this folder: Rscript effects.R
library(marginaleffects)
library(emmeans)
library(survival)
row <- 0:239
wave <- function(k) sin(k * (row + 1)^2)
d <- data.frame(x = wave(1), z = wave(2), w = 1 + row %% 4, tr = as.numeric(wave(3) > 0.3))
d$g <- factor(c("a", "b", "c")[1 + (wave(4) > -0.6) + (wave(4) > 0.5)])
d$h <- factor(ifelse(wave(5) > 0.2, "u", "v"))
d$sub <- factor(paste0(d$g, 1 + row %% ifelse(d$g == "a", 3, 2)))
signal <- d$x + 0.7 * d$tr + 0.4 * (d$g == "b") + 0.3 * d$z
d$y <- exp(signal / 2 + wave(6))
d$b <- as.numeric(signal + 2 * wave(6) > 0.5)
d$k <- factor(1 + (signal + 2 * wave(7) > -0.3) + (signal + 2 * wave(7) > 1.3), ordered = TRUE)
d$n <- floor(3 * d$y) * (d$z + 2 * wave(8) < 1)

effect <- function(e) unname(cbind(e$estimate, e$std.error))
ratio <- function(e) unname(exp(cbind(e$estimate, e$conf.low, e$conf.high)))
slope <- function(m, ...) effect(avg_slopes(m, ..., eps = 1e-4, numderiv = "richardson"))
# Estimate, error, lower end, upper end and p-value.
grid <- function(e, ...) {
  s <- summary(e, infer = TRUE, ...)
  unname(cbind(s[[attr(s, "estName")]], s$SE, as.matrix(s[attr(s, "clNames")]), s$p.value))
}
tight <- glm.control(epsilon = 1e-14)
logit <- glm(b ~ tr * x + g * h + log(z + 2), binomial, d, control = tight)
linear <- lm(log(y) ~ g * h + x + tr, d)
nested <- lm(y ~ g / sub + h + x, d)
multinomial <- nnet::multinom(k ~ x + g, d, trace = FALSE, reltol = 1e-15, maxit = 1000)
ordinal <- MASS::polr(k ~ x + g, d, Hess = TRUE, control = list(reltol = 1e-15))
inflated <- pscl::zeroinfl(n ~ x + tr | z, d, reltol = 1e-15)
compare <- function(...) avg_comparisons(logit, ..., numderiv = "richardson")
predicted <- function(...) avg_predictions(logit, ..., type = "response", numderiv = "richardson")
set.seed(1)
out <- list(
  binary = slope(logit, variables = "tr"),
  logged_column = slope(logit, variables = "z"),
  weighted = slope(logit, variables = "x", wts = "w"),
  weighted_by = slope(logit, variables = "x", by = "h", wts = "w"),
  ratio = ratio(compare(variables = "tr", comparison = "lnratioavg")),
  ratio_error = effect(compare(variables = "tr", comparison = "ratioavg")),
  odds_ratio = ratio(compare(variables = "g", comparison = "lnoravg")),
  ratio_of_number = ratio(compare(variables = "x", comparison = "lnratioavg")),
  standardised = effect(predicted(variables = "g")),
  multinomial = slope(multinomial, variables = "x"),
  ordinal = slope(ordinal, variables = "x"),
  inflated = rbind(slope(inflated, variables = "x"), slope(inflated, variables = "tr"), slope(inflated, variables = "z")),
  logit_by = grid(emmeans(logit, ~ g | h, type = "response")),
  logged = grid(emmeans(linear, "g", type = "response")),
  shifted_log = grid(emmeans(lm(log10(y + 1) ~ g + x, d), "g", type = "response")),
  root = grid(emmeans(lm(sqrt(y) ~ g + x, d), "g", type = "response")),
  pairs_by = grid(pairs(emmeans(linear, ~ g | h))),
  control = grid(contrast(emmeans(linear, "g"), "trt.vs.ctrl"), adjust = "mvt"),
  custom = grid(contrast(emmeans(linear, "g"), list(first = c(2, -1, -1), second = c(0, 1, -1)))),
  nest = grid(emmeans(nested, "g")),
  beside_nest = grid(emmeans(nested, "h")),
  within_nest = grid(emmeans(nested, "sub")),
  ordinal_means = grid(emmeans(ordinal, ~ k | g, mode = "prob"))
)

# Chosen changes, a separated level, and a Cox model with a factor by strata.
change <- function(m, ...) effect(avg_comparisons(m, ..., numderiv = "richardson"))
tight <- glm.control(epsilon = 1e-13, maxit = 100)
logit <- glm(b ~ tr * x + g * h + log(z + 2), binomial, d, control = tight)
# If level a never has the event, its rows add 0 to an average, and the others are fitted alone.
others <- glm(b ~ x + z + g, binomial, droplevels(subset(d, g != "a")), control = tight)
cox <- function(formula) unname(coef(summary(coxph(formula, d)))[, c(1, 3)])
out$changes <- list(
  rise = change(logit, variables = list(z = 0.5)),
  between = change(logit, variables = list(x = c(-0.5, 1)), by = "h"),
  labels = change(logit, variables = list(g = c("b", "c"))),
  ratio = exp(change(logit, variables = list(z = 0.5), comparison = "lnratioavg")[, 1]),
  separated = mean(d$g != "a") * effect(
    avg_predictions(others, variables = list(x = c(-0.5, 0.5)), numderiv = "richardson")
  ),
  by_strata = cox(Surv(y) ~ g * strata(h))
)
jsonlite::write_json(out, "effects.json", digits = I(10))
