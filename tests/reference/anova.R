# Makes anova.json, the tests of terms in models with several equations:
#   Rscript tests/reference/anova.R tests/reference/anova.json
suppressPackageStartupMessages({
  library(MASS); library(nnet); library(pscl); library(survival); library(car)
  library(sandwich); library(lmtest); library(jsonlite)
})
lr <- function(small, big) 2 * as.numeric(logLik(big) - logLik(small))
wald <- function(model, v, names) {
  b <- coef(model)[names]
  drop(b %*% solve(v[names, names], b))
}
out <- list()

several <- function(formula) multinom(formula, housing, Freq, trace = FALSE, reltol = 1e-15, maxit = 999)
both <- several(Sat ~ Infl + Cont)
out$multinomial <- c(
  lr(several(Sat ~ Cont), both), lr(several(Sat ~ Infl), both), lr(both, several(Sat ~ Infl * Cont)))
ordered <- polr(Sat ~ Infl * Cont, housing, Freq, control = list(reltol = 1e-15))
out$ordinal <- Anova(ordered)[["LR Chisq"]]

inflated <- function(formula) zeroinfl(formula, bioChemists, reltol = 1e-15)
full <- inflated(art ~ kid5 + ment | mar + ment)
out$zeroinfl <- sapply(
  c(art ~ ment | mar + ment, art ~ kid5 | mar + ment, art ~ kid5 + ment | ment, art ~ kid5 + ment | mar),
  function(formula) lr(inflated(formula), full))
out$zeroinfl_HC0 <- wald(full, sandwich(full), c("count_kid5", "zero_ment"))

cox <- coxph(Surv(stime, status) ~ Karn + cell + age, VA)
out$cox <- list(anova(cox)$Chisq[-1], Anova(cox)[["LR Chisq"]])
robust <- update(cox, robust = TRUE)
out$cox_HC0 <- wald(robust, vcov(robust), names(coef(robust))[-1])

write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE)
