# Makes mixed.json, the values of lme4, lmerTest and emmeans that the tests of mixed models expect:
#   Rscript mixed.R
# At these tolerances glmer.nb takes some minutes.
suppressMessages({library(lme4); library(lmerTest); library(emmeans); library(jsonlite)})
exact <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
exact_glm <- glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-9))

# Every seventh row is left out, so that nothing is balanced. The tests do the same.
prepared <- function(d) {
  d <- as.data.frame(d)
  row <- seq_len(nrow(d)) - 1
  d$w <- 1 + row %% 3
  d$o <- (row %% 5) / 10
  d[row %% 7 != 0, ]
}
# MASS has corrected one count since the copy that the tests load was made.
epil <- transform(MASS::epil, y = replace(y, 31, 21))
sets <- lapply(list(
  "lme4::sleepstudy" = sleepstudy, "lme4::Penicillin" = Penicillin, "lme4::Pastes" = Pastes,
  "MASS::oats" = MASS::oats, "lme4::cbpp" = cbpp, "MASS::epil" = epil,
  "nlme::Machines" = transform(nlme::Machines, Worker = as.character(Worker))
), prepared)

described <- function(fit, data, formula, options) {
  table <- coef(summary(fit))
  variances <- as.data.frame(VarCorr(fit))
  effects <- as.data.frame(ranef(fit))
  list(
    data = data, formula = formula, options = options, params = I(unname(table[, 1])),
    bse = I(unname(table[, 2])), df = if (isLMM(fit)) I(unname(table[, "df"])),
    llf = as.numeric(logLik(fit)), aic = AIC(fit), bic = BIC(fit), sdcor = I(sort(variances$sdcor)),
    fitted = unname(head(fitted(fit), 8)), modes = range(effects$condval),
    errors = range(effects$condsd)
  )
}
linear <- function(data, formula, weights = NULL, reml = TRUE) {
  d <- sets[[data]]
  d$weight <- if (is.null(weights)) 1 else d$w
  fit <- lmer(as.formula(formula), d, weights = weight, REML = reml, control = exact)
  described(fit, data, formula, list(weights = weights, reml = reml))
}
general <- function(data, formula, family, points = 1) {
  fit <- glmer(as.formula(formula), sets[[data]], family, nAGQ = points, control = exact_glm)
  options <- list(family = family$family, link = family$link, points = points)
  described(fit, data, formula, options)
}
herds <- "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
out <- list(versions = sapply(
  c("lme4", "lmerTest", "emmeans"), function(p) as.character(packageVersion(p)), simplify = FALSE
))
out$linear <- list(
  slopes = linear("lme4::sleepstudy", "Reaction ~ Days + (Days | Subject)"),
  ml = linear("lme4::sleepstudy", "Reaction ~ Days + (Days | Subject)", reml = FALSE),
  independent = linear("lme4::sleepstudy", "Reaction ~ Days + (Days || Subject)"),
  weighted = linear("lme4::sleepstudy", "Reaction ~ Days + offset(o) + (Days | Subject)", "w"),
  crossed = linear("lme4::Penicillin", "diameter ~ o + (1 | plate) + (1 | sample)"),
  nested = linear("lme4::Pastes", "strength ~ o + (1 | batch/cask)"),
  factor = linear("nlme::Machines", "score ~ Machine + (0 + Machine | Worker)"),
  split_plot = linear("MASS::oats", "Y ~ N * V + (1 | B/V)")
)
out$general <- list(
  logit = general("lme4::cbpp", herds, binomial()),
  cloglog = general("lme4::cbpp", herds, binomial("cloglog")),
  quadrature = general("lme4::cbpp", herds, binomial(), 9),
  poisson = general("MASS::epil", "y ~ lbase + trt + offset(o) + (V4 | subject)", poisson()),
  crossed = general("MASS::epil", "y ~ lbase + (1 | subject) + (1 | period)", poisson())
)
counts <- glmer.nb(y ~ lbase + trt + (1 | subject), sets[["MASS::epil"]], control = exact_glm)
out$negative_binomial <- described(counts, "MASS::epil", "y ~ lbase + trt + (1 | subject)", NULL)
out$negative_binomial$alpha <- 1 / getME(counts, "glmer.nb.theta")

oats <- lmer(Y ~ N * V + (1 | B/V), sets[["MASS::oats"]], control = exact)
additive <- lmer(Y ~ N + V + (1 | B/V), sets[["MASS::oats"]], control = exact)
blocks <- lmer(Y ~ N + V + (1 | B), sets[["MASS::oats"]], control = exact)
terms <- function(type) unname(as.matrix(anova(oats, type = type)[, c("NumDF", "DenDF", "F value")]))
means <- suppressMessages(emmeans(oats, "V", lmer.df = "satterthwaite"))
restrictions <- rbind(c(0, 1, 0, 0, 0, 0), c(0, 0, 0, 0, 1, -1), c(0, 0, 1, 0, 0, 2))
out$oats <- list(
  anova = lapply(1:3, terms),
  means = unname(as.matrix(summary(means)[, c("emmean", "SE", "df")])),
  pairs = unname(as.matrix(summary(pairs(means))[, c("SE", "df", "p.value")])),
  f_test = unname(unlist(contest(additive, restrictions)[c("F value", "DenDF")])),
  ml_ratio = suppressMessages(anova(additive, oats))$Chisq[2],
  reml_ratio = anova(blocks, additive, refit = FALSE)$Chisq[2],
  ratio_to_ols = suppressMessages(anova(blocks, lm(Y ~ N + V, sets[["MASS::oats"]])))$Chisq[2]
)

sleep <- lmer(Reaction ~ Days + (Days | Subject), sets[["lme4::sleepstudy"]], control = exact)
ends <- function(fit) unname(suppressMessages(confint(fit, delta = 0.2)))
out$profiles <- list(
  sleep = ends(sleep),
  herds = ends(glmer(as.formula(herds), sets[["lme4::cbpp"]], binomial, control = exact_glm))
)
write_json(out, "mixed.json", auto_unbox = TRUE, digits = 10, null = "null")
