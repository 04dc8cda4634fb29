# Makes clusters.json, the errors for few clusters and for panels:
#   Rscript tests/reference/clusters.R tests/reference/clusters.json
suppressPackageStartupMessages({
  library(AER); library(clubSandwich); library(fixest); library(jsonlite)
})
data(Fatalities)
d <- transform(Fatalities, rate = 1e4 * fatal / pop, year = as.numeric(as.character(year)), w = pop / 1e6)
# Fourteen states, with gaps.
d <- d[setdiff(1:98, seq(9, 98, 9)), ]
slopes <- c("beertax", "unemp")
few <- function(m) {
  two <- vcovCR(m, d$state, "CR2")
  tests <- coef_test(m, two, coefs = slopes)
  joint <- Wald_test(m, constrain_zero(slopes), two, test = "HTZ")
  list(CR2 = tests$SE, df = tests$df, p = tests$p_Satt, joint = c(joint$Fstat, joint$df_denom, joint$p_val))
}
with_CR3 <- function(m) c(few(m), list(CR3 = unname(sqrt(diag(vcovCR(m, d$state, "CR3")))[slopes])))
# Weights are inverse variances, so the weighted fit is least squares on rescaled rows.
r <- sqrt(d$w)
rescaled <- function(formula) {
  x <- r * model.matrix(formula, d)
  lm(y ~ 0 + ., data.frame(y = r * d$rate, x))
}
poisson <- glm(nfatal1517 ~ beertax + unemp + offset(log(w)), poisson, d, control = list(epsilon = 1e-14))
out <- list(few = list(
  plain = with_CR3(lm(rate ~ beertax + unemp, d)),
  weighted = with_CR3(rescaled(~ beertax + unemp)),
  absorbed = few(lm(rate ~ beertax + unemp + state + factor(year), d)),
  both = few(rescaled(~ beertax + unemp + droplevels(state) + factor(year))),
  instrumented = with_CR3(ivreg(rate ~ beertax + unemp | baptist + mormon + unemp, data = d))))
jackknife <- function(formula) {
  fits <- sapply(unique(d$state), function(s) coef(lm(formula, d[d$state != s, ]))[slopes])
  unname(sqrt(rowSums((fits - coef(lm(formula, d))[slopes])^2)))
}
out$few$absorbed$CR3 <- jackknife(rate ~ beertax + unemp + state + factor(year))
# The last step of the iteration is least squares on rescaled rows.
r <- sqrt(fitted(poisson))
step <- lm(I(r * residuals(poisson, "working")) ~ 0 + I(r * model.matrix(poisson)))
errors <- function(m, type) unname(sqrt(diag(vcovCR(m, d$state, type))))
out$poisson <- list(CR2 = errors(step, "CR2"), CR3 = errors(poisson, "CR3"))

panel <- function(formula) feols(formula, d, panel.id = ~ state + year, notes = FALSE)
out$lags <- lapply(c(
  "rate ~ l(beertax, -1:1) + d(unemp)", "d(rate) ~ l(rate) + f(log(income), 2) | year",
  "rate ~ l(beertax, 1:2):unemp | state"), function(formula) {
  m <- panel(as.formula(formula))
  list(formula = formula, names = names(coef(m)), params = unname(coef(m)), nobs = nobs(m))
})
m <- panel(rate ~ beertax + unemp | state)
raw <- ssc(K.adj = FALSE, G.adj = FALSE)
out$over_time <- list(
  "hac-panel" = as.numeric(se(m, NW(2), ssc = raw)), "hac-groupsum" = as.numeric(se(m, DK(2), ssc = raw)))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE)
