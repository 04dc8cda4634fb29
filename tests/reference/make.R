# Makes r.json, the values that the tests expect:
#   python tests/reference/export.py FOLDER && Rscript tests/reference/make.R FOLDER tests/reference/r.json
suppressPackageStartupMessages({
  library(splines); library(MASS); library(sandwich); library(lmtest); library(car)
  library(fixest); library(emmeans); library(marginaleffects); library(logistf); library(jsonlite)
})
args <- commandArgs(TRUE)
invisible(Sys.setlocale("LC_COLLATE", "C"))
load_data <- function(name) read.csv(file.path(args[1], paste0(sub("::", "-", name), ".csv")),
                                     stringsAsFactors = TRUE, na.strings = "", check.names = FALSE)
errors <- function(v) unname(sqrt(diag(v)))
tight <- glm.control(1e-15, 500)
out <- list(versions = c(R = as.character(getRversion()), sapply(
  c("MASS", "sandwich", "lmtest", "car", "fixest", "emmeans", "marginaleffects", "logistf"),
  function(p) as.character(packageVersion(p)))))

# Linear models, fitted without every tenth row; the first eight of those are predicted.
formulas <- list(
  "ISLR::Auto" = c(
    "mpg ~ horsepower", "mpg ~ horsepower + I(horsepower^2)",
    "mpg ~ poly(horsepower, 5)", "mpg ~ poly(horsepower, 3, raw = TRUE)", "1/mpg ~ weight + factor(origin)",
    "log(mpg) ~ log(weight) * as.factor(origin)", "mpg ~ (weight + year + acceleration)^2",
    "mpg ~ relevel(factor(cylinders), ref = \"4\") + weight", "mpg ~ ordered(origin) + year",
    "mpg ~ factor(origin, levels = c(3, 1, 2), labels = c(\"JP\", \"US\", \"EU\"))",
    "mpg ~ scale(weight) + scale(year, scale = FALSE)", "mpg ~ weight + I(year %% 2) + I(year %/% 5)",
    "mpg ~ pmin(horsepower, 150) + pmax(weight - 3000, 0)", "mpg ~ weight + (year > 79)",
    "mpg ~ I(cylinders %in% c(4, 6)) + I(!(origin == 1))", "mpg ~ I(year > 75 & origin != 1 | weight < 2000)",
    "mpg ~ ifelse(origin == 1, \"home\", \"away\") * weight", "sqrt(mpg) ~ log2(weight) + log10(horsepower) + log1p(year)",
    "mpg ~ log(weight, 2) + exp(-acceleration/10) + abs(year - 76)", "mpg ~ sin(2*pi*year/12) + cos(2*pi*year/12) + atan(acceleration)",
    "mpg ~ poly(weight, year, degree = 2)", "mpg ~ I((weight > 3000) + (year > 76))", "mpg ~ I(-2^2 * weight^-1)",
    "mpg ~ C(factor(origin), contr.sum) + C(factor(cylinders), contr.treatment, base = 2)"),
  "ISLR::Wage" = c(
    "wage ~ poly(age, 4)", "wage ~ cbind(age, age^2, age^3)", "wage ~ bs(age, knots = c(25, 40, 60))",
    "wage ~ bs(age, df = 6)", "wage ~ bs(age, df = 5, degree = 2)", "wage ~ ns(age, df = 4)",
    "wage ~ ns(year, 4) + ns(age, 5) + education", "wage ~ ns(age, knots = c(30, 50), Boundary.knots = c(25, 65))",
    "wage ~ cut(age, c(17, 30, 45, 60, 80))", "wage ~ cut(age, seq(10, 90, by = 20), right = FALSE)",
    "logwage ~ jobclass * health + age", "wage ~ interaction(jobclass, health)", "wage ~ as.numeric(education) + age",
    "wage ~ ordered(education)", "wage ~ jobclass/age", "wage ~ jobclass + age %in% jobclass",
    "wage ~ 0 + race + age", "wage ~ jobclass:health - 1", "wage ~ bs(age, 4):jobclass + jobclass",
    "wage ~ bs(age, df = 6, intercept = TRUE) - 1", "wage ~ factor(year, levels = 2009:2003)"),
  "ISLR::Carseats" = c("Sales ~ . + Income:Advertising + Price:Age", "Sales ~ ShelveLoc * US * Urban",
    "Sales ~ (Price + US + Urban)^3 - Price:US:Urban", "Sales - Price/100 ~ Age + ShelveLoc",
    "Sales ~ Price + offset(Advertising/10)", "Sales ~ C(ShelveLoc, helmert) + I(Price/CompPrice)"),
  "datasets::iris" = c("log(Sepal.Length) ~ log(Petal.Length) * Species", "Sepal.Length ~ .", "Sepal.Width ~ .^2",
    "Petal.Width ~ Species/Petal.Length - 1", "`Sepal.Length` ~ I(Petal.Length * Petal.Width)"),
  "datasets::airquality" = c("Ozone ~ Solar.R + Wind * Temp", "log(Ozone) ~ is.na(Solar.R) + factor(Month)",
    "Ozone ~ ifelse(is.na(Solar.R), 0, Solar.R) + Temp"),
  "datasets::npk" = c("yield ~ factor(block) + factor(N) * factor(P) + factor(K)"),
  "carData::Prestige" = c("prestige ~ education + log2(income) + type", "prestige ~ type * (education + income)",
    "prestige ~ relevel(type, \"prof\") + poly(women, 2)"),
  "MASS::Boston" = c("medv ~ . - age", "medv ~ lstat * age", "medv ~ poly(lstat, 5) + log(rm)"),
  "wooldridge::wage1" = c("log(wage) ~ female * married + educ + exper + I(exper^2) + tenure + I(tenure^2)",
    "lwage ~ female * I(educ - 12.5)")
)
# R recomputes these on the new rows, or checks the levels of a column that it does not use, so
# only the fit is compared.
relearned <- list("ISLR::Auto" = c("mpg ~ . - name", "mpg ~ I(weight - mean(weight)) + I(year/sd(year))", "mpg ~ cut(weight, 4)"))
linear <- function(data_name, formula, predicts) {
  d <- load_data(data_name)
  held <- which(seq_len(nrow(d)) %% 10 == 0)
  m <- lm(as.formula(formula), d[-held, ])
  new <- d[head(held, 8), ]
  list(data = data_name, formula = formula, names = I(names(coef(m))), params = I(unname(coef(m))), bse = I(errors(vcov(m))),
       predicted = if (predicts) unname(suppressWarnings(predict(m, new))))
}
each <- function(cases, predicts) unlist(lapply(names(cases), function(n)
  lapply(cases[[n]], linear, data_name = n, predicts = predicts)), recursive = FALSE)
out$formulas <- c(each(formulas, TRUE), each(relearned, FALSE))

p <- load_data("panel")
families <- list(
  gaussian = list(gaussian, "pos", c("identity", "log", "inverse")),
  binomial = list(binomial, "cbind(s, r)", c("logit", "probit", "cloglog", "cauchit", "log")),
  quasibinomial = list(quasibinomial, "cbind(s, r)", "logit"),
  poisson = list(poisson, "k", c("log", "identity", "sqrt")), quasipoisson = list(quasipoisson, "k", "log"),
  gamma = list(Gamma, "pos", c("inverse", "log", "identity")),
  inverse_gaussian = list(inverse.gaussian, "pos", c("1/mu^2", "inverse", "log", "identity")))
describe <- function(m) list(params = unname(coef(m)), bse = errors(vcov(m)), deviance = deviance(m), null_deviance = m$null.deviance,
  pvalues = unname(coef(summary(m))[, 4]), llf = as.numeric(logLik(m)), HC0 = errors(vcovHC(m, "HC0")), HC3 = errors(vcovHC(m, "HC3")),
  resid_deviance = unname(head(resid(m))), resid_pearson = unname(head(resid(m, "pearson"))))
out$glm <- unlist(lapply(names(families), function(name) lapply(families[[name]][[3]], function(link) {
  formula <- paste(families[[name]][[2]], "~ x + z + g")
  fit <- function(start) glm(as.formula(formula), families[[name]][[1]](link), p, weights = w, control = tight, start = start)
  # R's weights are those of the iteration before the last, so restart at the optimum.
  m <- fit(coef(fit(coef(fit(NULL)))))
  c(list(formula = formula, family = name, link = link), describe(m))
})), recursive = FALSE)
m <- glm.nb(k ~ x + z + g + offset(log(w)), p, control = glm.control(1e-13, 200))
out$negative_binomial <- c(describe(m), alpha = 1 / m$theta, aic = AIC(m))

firth <- function(formula, data_name) {
  m <- logistf(as.formula(formula), load_data(data_name), control = logistf.control(1000, xconv = 1e-12, gconv = 1e-12, lconv = 1e-12),
               plcontrol = logistpl.control(1000, xconv = 1e-10, lconv = 1e-10))
  list(formula = formula, data = data_name, params = unname(coef(m)), bse = errors(m$var), low = unname(m$ci.lower), high = unname(m$ci.upper))
}
out$firth <- list(firth("case ~ spontaneous + induced + education", "datasets::infert"), firth("low ~ age + lwt + factor(ptl) + smoke", "MASS::birthwt"))

# Inference on real data, with missing rows, weights and unbalanced factors.
d <- load_data("penguins")
d$w <- 1 + seq_len(nrow(d)) %% 4
d$site <- seq_len(nrow(d)) %/% 9
table_of <- function(t) unname(as.matrix(as.data.frame(t)))
effects <- function(t) list(estimate = I(t$estimate), std_error = I(t$std.error))
inference <- function(m, refit) {
  old <- options(contrasts = c("contr.sum", "contr.poly")); sums <- refit(); options(old)
  means <- emmeans(m, "species", type = "response")
  s <- summary(means); tukey <- summary(pairs(emmeans(m, "species")), infer = TRUE)
  list(HC = lapply(paste0("HC", 0:3), function(type) errors(vcovHC(m, type))),
       cluster = errors(vcovCL(m, ~site, type = "HC1")), two_way = errors(vcovCL(m, ~site + w, type = "HC1", multi0 = FALSE)),
       newey_west = errors(NeweyWest(m, 3, prewhite = FALSE)),
       anova1 = table_of(anova(m)), anova2 = table_of(Anova(m, type = 2)), anova3 = table_of(Anova(sums, type = 3)),
       slope = effects(avg_slopes(m, variables = "bill_depth_mm", numderiv = "richardson", eps = 5e-4)),
       slope_by = effects(avg_slopes(m, variables = "bill_depth_mm", by = "species", numderiv = "richardson", eps = 5e-4)),
       contrast = effects(avg_comparisons(m, variables = "species", numderiv = "richardson")),
       means = table_of(s[-1]), tukey = table_of(tukey[-1]), holm = summary(pairs(emmeans(m, "species"), adjust = "holm"))$p.value,
       vif = table_of(suppressMessages(vif(m))), hat = unname(head(hatvalues(m))), rstudent = unname(head(rstudent(m))),
       cooks = unname(head(cooks.distance(m))), dffits = unname(head(dffits(m))), dfbetas = unname(head(dfbetas(m))))
}
fit_linear <- function() lm(body_mass_g ~ species * sex + bill_depth_mm + log(flipper_length_mm) + species:bill_depth_mm, d, weights = w)
fit_logit <- function() {
  fit <- function(start) glm(sex ~ species * bill_depth_mm + island + log(flipper_length_mm), binomial, d, weights = w, control = tight, start = start)
  fit(coef(fit(NULL)))
}
m <- fit_linear()
out$linear <- c(inference(m, fit_linear), list(anova2_HC3 = table_of(Anova(m, white.adjust = "hc3")),
  ratio = unlist(deltaMethod(coef(m), "sexmale / bill_depth_mm", vcov(m))[1:2], use.names = FALSE),
  nested = table_of(anova(lm(body_mass_g ~ species + sex, d, weights = w), m)),
  nested_HC3 = waldtest(lm(body_mass_g ~ species + sex, d, weights = w), m, vcov = function(m) vcovHC(m, "HC3"))$F[2]))
m <- glm(sex ~ species * bill_depth_mm + island + log(flipper_length_mm), binomial, d, weights = w, control = tight)
m <- update(m, start = coef(m))
out$logit <- inference(m, function() glm(formula(m), binomial, d, weights = w, control = tight))
out$logit$profile <- unname(confint(profile(m, del = 0.02, maxsteps = 400)))
m <- lm(body_mass_g ~ species + sex + bill_depth_mm, d)
pair <- function(t) unname(c(t$statistic, t$p.value))
out$diagnostics <- list("Breusch-Pagan" = pair(bptest(m)), RESET = pair(resettest(m)), "Breusch-Godfrey" = pair(bgtest(m)))

absorbed <- function(formula, weighted) {
  m <- feols(as.formula(formula), p, weights = if (weighted) ~w, fixef.tol = 1e-11, notes = FALSE)
  list(formula = formula, weighted = weighted, params = I(unname(coef(m))), nobs = nobs(m), df_resid = degrees_freedom(m, "resid"),
       rsquared = unname(r2(m, "r2")), rsquared_adj = unname(r2(m, "ar2")), rsquared_within = unname(r2(m, "wr2")), fitted = head(fitted(m)),
       errors = lapply(list(iid = "iid", HC1 = "hetero", firm = ~firm, state = ~state, product = ~product, "state+year" = ~state + year),
                       function(v) list(bse = I(as.numeric(se(m, vcov = v))), pvalues = I(as.numeric(pvalue(m, vcov = v))))))
}
out$absorbed <- unlist(lapply(c("y ~ x + z | firm", "y ~ x + z + g | firm + year", "y ~ x | firm + year + product",
  "y ~ x + z | state^year", "y ~ x | firm + state^year"), function(f) lapply(c(FALSE, TRUE), absorbed, formula = f)), recursive = FALSE)

writeLines(toJSON(out, digits = I(15), auto_unbox = TRUE, na = "null", null = "null"), args[2])
