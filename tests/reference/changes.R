# Chosen changes from marginaleffects, adjusted p-values, and Cox models with a factor by strata.
# Run in this folder: Rscript changes.R
library(marginaleffects)
library(survival)
row <- 0:239
wave <- function(k) sin(k * (row + 1)^2)
d <- data.frame(x = wave(1), z = wave(2), w = 1 + row %% 4, tr = as.numeric(wave(3) > 0.3))
d$g <- factor(c("a", "b", "c")[1 + (wave(4) > -0.6) + (wave(4) > 0.5)])
d$h <- factor(ifelse(wave(5) > 0.2, "u", "v"))
signal <- d$x + 0.7 * d$tr + 0.4 * (d$g == "b") + 0.3 * d$z
d$y <- exp(signal / 2 + wave(6))
d$b <- as.numeric(signal + 2 * wave(6) > 0.5)

effect <- function(e) unname(cbind(e$estimate, e$std.error))
change <- function(m, ...) effect(avg_comparisons(m, ..., numderiv = "richardson"))
tight <- glm.control(epsilon = 1e-13, maxit = 100)
logit <- glm(b ~ tr * x + g * h + log(z + 2), binomial, d, control = tight)
# If level a never has the event, its rows add 0 to an average, and the others are fitted alone.
others <- glm(b ~ x + z + g, binomial, droplevels(subset(d, g != "a")), control = tight)
cox <- function(formula) unname(coef(summary(coxph(formula, d)))[, c(1, 3)])
out <- list(
  rise = change(logit, variables = list(z = 0.5)),
  between = change(logit, variables = list(x = c(-0.5, 1)), by = "h"),
  labels = change(logit, variables = list(g = c("b", "c"))),
  ratio = exp(change(logit, variables = list(z = 0.5), comparison = "lnratioavg")[, 1]),
  separated = mean(d$g != "a") * effect(
    avg_predictions(others, variables = list(x = c(-0.5, 0.5)), numderiv = "richardson")
  ),
  by_strata = cox(Surv(y) ~ g * strata(h))
)
jsonlite::write_json(out, "changes.json", digits = I(10))
