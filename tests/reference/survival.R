# Makes survival.json, the values expected of coxph, survreg, tobit, quantreg and rlm:
#   Rscript tests/reference/survival.R tests/reference/survival.json
suppressPackageStartupMessages({
  library(survival); library(AER); library(quantreg); library(MASS); library(jsonlite)
})
data(Affairs); data(engel); data(barro)
errors <- function(v) I(unname(sqrt(diag(v))))
values <- function(x) I(as.vector(unname(x)))

# A case names its data as package::name, and its weights as an expression.
run <- function(fitter, case, ...) {
  frame <- get(sub(".*::", "", case$data))
  arguments <- c(list(as.formula(case$formula), data = frame), case$options, list(...))
  if (!is.null(case$weights)) arguments$weights <- eval(str2lang(case$weights), frame)
  do.call(fitter, arguments)
}
case <- function(data, formula, weights = NULL, ...) {
  Filter(length, list(data = data, formula = formula, weights = weights, options = list(...)))
}
each <- function(cases, describe) lapply(cases, function(case) c(case, describe(case)))
first_rows <- function(case) get(sub(".*::", "", case$data))[1:3, ]

lung_terms <- "Surv(time, status) ~ age + sex + ph.ecog"
cox <- each(list(
  efron = case("survival::cancer", lung_terms),
  breslow = case("survival::cancer", lung_terms, ties = "breslow"),
  whole_weights = case("survival::cancer", lung_terms, "1 + age %% 3"),
  fractional_weights = case("survival::cancer", lung_terms, "age / 60"),
  offset = case("survival::cancer", "Surv(time, status) ~ age + offset(sex / 2)"),
  interaction = case("MASS::VA", "Surv(stime, status) ~ Karn * age + factor(prior)"),
  strata = case("MASS::VA", "Surv(stime, status) ~ Karn + age + strata(cell, treat)"),
  start_stop = case("survival::heart", "Surv(start, stop, event) ~ age + surgery * transplant"),
  start_stop_strata = case("survival::cgd", "Surv(tstart, tstop, status) ~ treat + age + strata(sex)",
                           "1 + id %% 2"),
  cluster = case("survival::cgd", "Surv(tstart, tstop, status) ~ treat + age + cluster(id)")
), function(case) {
  tight <- coxph.control(eps = 1e-13, toler.chol = 1e-14)
  fit <- run(coxph, case, control = tight, model = TRUE, x = TRUE)
  scores <- residuals(fit, "dfbeta", weighted = TRUE)
  times <- unname(quantile(fit$y[, ncol(fit$y) - 1], c(0.1, 0.3, 0.5), type = 1))
  curve <- summary(survfit(fit, first_rows(case)[1, ]), times = times)
  zph <- function(transform) values(cox.zph(fit, transform)$table[, "chisq"])
  list(coef = values(coef(fit)), se = errors(vcov(fit)), robust = errors(crossprod(scores)),
       loglik = fit$loglik, aic = AIC(fit), bic = BIC(fit), score = fit$score,
       concordance = unname(fit$concordance["concordance"]),
       linear = values(predict(fit, first_rows(case), reference = "sample")),
       martingale = values(head(residuals(fit))), deviance = values(head(residuals(fit, "deviance"))),
       schoenfeld = values(colSums(as.matrix(residuals(fit, "schoenfeld"))^2)),
       zph = sapply(c("km", "rank", "identity", "log"), zph, simplify = FALSE),
       curve = list(times = times, survival = values(curve$surv), std_error = values(curve$std.err),
                    conf_low = values(curve$lower), conf_high = values(curve$upper)))
})

table_of <- function(fit) c(coef(fit), if (nrow(vcov(fit)) > length(coef(fit))) log(fit$scale))
censored <- function(fitter) function(case) {
  fit <- run(fitter, case, control = survreg.control(rel.tolerance = 1e-14), model = TRUE)
  median <- predict(fit, first_rows(case), type = "quantile", p = 0.5, se.fit = TRUE)
  list(coef = values(table_of(fit)), se = errors(vcov(fit)), loglik = fit$loglik, aic = AIC(fit),
       scale = fit$scale, predicted = values(predict(fit, first_rows(case))),
       median = values(median$fit), median_se = values(median$se.fit))
}
left_terms <- "Surv(time, status, type = 'left') ~ age + sex"
dists <- c("weibull", "exponential", "lognormal", "loglogistic", "gaussian", "logistic")
survregs <- each(c(
  sapply(dists, function(dist) case("survival::cancer", lung_terms, dist = dist), simplify = FALSE),
  list(left_weibull = case("survival::cancer", left_terms),
       left_loglogistic = case("survival::cancer", left_terms, dist = "loglogistic"),
       weights = case("survival::cancer", lung_terms, "age / 60"),
       fixed_scale = case("survival::cancer", lung_terms, scale = 0.8),
       cluster = case("survival::cgd", "Surv(tstop - tstart, status) ~ treat + age + cluster(id)"))
), censored(survreg))

affairs <- "affairs ~ age + yearsmarried + religiousness + rating"
tobits <- each(list(
  left = case("AER::Affairs", affairs),
  both = case("AER::Affairs", affairs, right = 4),
  right = case("AER::Affairs", affairs, left = -1, right = 7),
  weights = case("AER::Affairs", affairs, "education / 10")
), censored(tobit))

quantiles <- each(list(
  median = case("quantreg::engel", "foodexp ~ income", tau = 0.5),
  low = case("quantreg::engel", "foodexp ~ income + I(income^2)", tau = 0.05),
  weights = case("quantreg::engel", "foodexp ~ income", "1000 / income", tau = 0.9),
  wide = case("quantreg::barro", "y.net ~ lgdp2 + mse2 + fse2 + lexp2 + Iy2 + gcony2", tau = 0.25)
), function(case) list(coef = values(coef(run(rq, case)))))

# MASS rounds the normal's median absolute deviation to 0.6745, which moves the sixth digit.
robust <- each(list(
  weights = case("quantreg::engel", "foodexp ~ income", "1000 / income")
), function(case) list(coef = values(coef(run(rlm, case, acc = 1e-14, maxit = 500)))))

# A group with no events: its coefficient runs off, and the others settle.
idle <- transform(cancer, idle = status == 1 & age > 70)
far <- coxph.control(eps = 1e-14, toler.chol = 1e-15, iter.max = 100)
monotone <- suppressWarnings(coxph(Surv(time, status) ~ age + sex + idle, idle, control = far))
fit <- coxph(Surv(time, status) ~ age + sex + ph.ecog, cancer)

packages <- c("survival", "AER", "quantreg", "MASS")
write_json(list(
  versions = c(R = as.character(getRversion()), lapply(setNames(nm = packages), function(p) as.character(packageVersion(p)))),
  coxph = cox, survreg = survregs, tobit = tobits, quantreg = quantiles, rlm = robust,
  monotone = list(coef = values(coef(monotone)[1:2]), se = errors(vcov(monotone)[1:2, 1:2]),
                  loglik = monotone$loglik[2], concordance = unname(monotone$concordance["concordance"])),
  cox_drop1 = values(drop1(update(fit, data = na.omit(cancer[all.vars(formula(fit))])), test = "Chisq")$LRT[-1])
), commandArgs(TRUE)[1], auto_unbox = TRUE, digits = 13)
