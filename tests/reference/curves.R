# Makes curves.json, the values expected of survfit, finegray, tt() and conditional_logit:
#   Rscript tests/reference/curves.R tests/reference/curves.json
suppressPackageStartupMessages({ library(survival); library(jsonlite) })
values <- function(x) I(as.vector(unname(x)))
described <- function(fit) list(
  coef = values(coef(fit)), se = values(sqrt(diag(vcov(fit)))), loglik = values(fit$loglik))
tight <- coxph.control(eps = 1e-12, toler.chol = 1e-13)

set.seed(1)
n <- 150
d <- data.frame(x = round(rnorm(n), 2), z = rbinom(n, 1, 0.5), g = sample(c("a", "b", "c"), n, TRUE),
                w = round(runif(n, 0.5, 3), 2), id = sample(40, n, TRUE), f = sample(3, n, TRUE))
d$t <- ceiling(10 * rexp(n, exp(d$x / 2)))
d$cause <- sample(0:2, n, TRUE, c(0.25, 0.45, 0.3))
d$e <- as.integer(d$cause > 0)
d$entry <- floor(d$t * runif(n) * rbinom(n, 1, 0.4))
d$y <- rbinom(n, 1, plogis(d$x))
d$row <- seq_len(n)
times <- c(2, 5.5, 12)

curve <- function(fit) {
  at <- summary(fit, times = times)
  list(estimate = values(if (is.null(at$pstate)) at$surv else at$pstate[, -1]),
       se = values(if (is.null(at$pstate)) at$std.err else at$std.err[, -1]),
       low = values(if (is.null(at$pstate)) at$lower else at$lower[, -1]),
       high = values(if (is.null(at$pstate)) at$upper else at$upper[, -1]))
}
km <- function(fit) c(curve(fit), list(medians = unname(summary(fit)$table[, 7:9])))
survfits <- list(
  plain = km(survfit(Surv(t, e) ~ g, d)),
  crossed = km(survfit(Surv(t, e) ~ z + I(x > 0), d)),
  entry = km(survfit(Surv(entry, t, e) ~ z, d)),
  repeats = km(survfit(Surv(t, e) ~ z, d, weights = f)),
  sampled = km(survfit(Surv(t, e) ~ z, d, weights = w, robust = TRUE)),
  clustered = km(survfit(Surv(entry, t, e) ~ z, d, weights = w, cluster = id, id = row, robust = TRUE)))
incidences <- list(
  plain = curve(survfit(Surv(t, factor(cause)) ~ z, d)),
  entry = curve(survfit(Surv(entry, t, factor(cause)) ~ z, d, id = row)),
  sampled = curve(survfit(Surv(t, factor(cause)) ~ z, d, weights = w)),
  clustered = curve(survfit(Surv(t, factor(cause)) ~ z, d, cluster = id)))
logranks <- list(
  plain = survdiff(Surv(t, e) ~ g, d)$chisq,
  within = survdiff(Surv(t, e) ~ g + strata(z), d)$chisq,
  peto = survdiff(Surv(t, e) ~ g + strata(z), d, rho = 1)$chisq,
  clustered = coxph(Surv(t, e) ~ g + cluster(id), d, ties = "breslow")$rscore[1])

expanded <- finegray(Surv(t, factor(cause)) ~ ., d, etype = "1")
within <- finegray(Surv(t, factor(cause)) ~ x + z + g + row + strata(g), d, etype = "2")
left <- "Surv(fgstart, fgstop, fgstatus) ~"
weighted <- function(terms, frame, ...) {
  coxph(as.formula(paste(left, terms)), frame, weights = fgwt, control = tight, model = TRUE, ...)
}
fit <- weighted("x + g + cluster(row)", expanded)
finegrays <- list(
  plain = c(described(fit), curve(survfit(fit, data.frame(x = 1, g = "b")))),
  breslow = described(weighted("x + g + cluster(row)", expanded, ties = "breslow")),
  clustered = described(weighted("x + g + cluster(id)", expanded)),
  strata = described(weighted("x + z + strata(g) + cluster(row)", within)))

by_log <- function(x, t, ...) x * log(t)
varying <- list(
  plain = coxph(Surv(t, e) ~ x + tt(x) + g, d, tt = by_log, control = tight),
  breslow = coxph(Surv(t, e) ~ x + tt(x) + g, d, tt = by_log, control = tight, ties = "breslow"),
  entry = coxph(Surv(entry, t, e) ~ x + tt(x) + strata(g) + offset(z / 2), d, tt = by_log, control = tight),
  clustered = coxph(Surv(t, e) ~ x + tt(x) + cluster(id), d, weights = f, tt = by_log, control = tight),
  two = coxph(Surv(t, e) ~ tt(x) + z + tt(z), d, control = tight,
              tt = list(function(x, t, ...) (x + t / 10)^2, function(x, t, ...) x * (t > 5))))

conditional <- list(
  small = clogit(y ~ x + g + strata(id), d, control = tight),
  large = clogit(y ~ x * z + offset(w / 3) + strata(g), d, control = tight))

fit <- coxph(Surv(t, e) ~ x + z, d, control = tight)
new <- data.frame(x = c(-1, 1), z = c(0, 1))
mean_curve <- function(value) rowMeans(summary(survfit(fit, transform(d, z = value)), times = times)$surv)
zph <- cox.zph(fit, terms = FALSE)
cox <- list(medians = unname(summary(survfit(fit, new))$table[, 7:9]),
            standardised = values(sapply(0:1, mean_curve)), scaled = unname(zph$y))

write_json(list(data = d, times = times, survfit = survfits, incidence = incidences,
                logrank = logranks, finegray = finegrays, tt = lapply(varying, described),
                clogit = lapply(conditional, described), cox = cox),
           commandArgs(TRUE)[1], digits = 13, auto_unbox = TRUE, dataframe = "columns", na = "null")
