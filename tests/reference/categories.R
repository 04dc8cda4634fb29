# Makes categories.json, the values that the tests of labels and of counts with zeros expect:
#   Rscript tests/reference/categories.R tests/reference/categories.json
suppressPackageStartupMessages({
  library(MASS); library(nnet); library(pscl); library(ordinal); library(sandwich); library(car)
  library(marginaleffects); library(jsonlite)
})
errors <- function(v) unname(sqrt(diag(v)))
rows <- function(m) unname(as.matrix(m))
packages <- c("MASS", "nnet", "pscl", "ordinal", "sandwich", "car", "marginaleffects")
out <- list(versions = c(R = as.character(getRversion()),
                         sapply(packages, function(p) as.character(packageVersion(p)))))

# Labels. The tests read Type in alphabetical order.
housing$Type <- factor(as.character(housing$Type))
housing$shift <- (seq_len(72) %% 5) / 4
people <- housing[rep(seq_len(72), housing$Freq), ]
people$block <- seq_len(nrow(people)) %% 40
new <- housing[c(1, 20, 72), ]

m <- multinom(relevel(factor(Sat, ordered = FALSE), "Medium") ~ Infl + Type + Cont, people,
              reltol = 1e-16, maxit = 1000, trace = FALSE)
slopes <- avg_comparisons(m, variables = "Cont")
out$multinomial <- list(
  coef = c(t(coef(m))), se = errors(vcov(m)), llf = c(logLik(m)), aic = AIC(m),
  probs = rows(predict(m, new, "probs")[, levels(housing$Sat)]),
  anova = Anova(m)[["LR Chisq"]],
  slopes = as.list(setNames(slopes$estimate, slopes$group)),
  slopes_se = as.list(setNames(slopes$std.error, slopes$group)))

# polr's optimiser and Hessian are approximate, so the errors are those of clm, which fits the
# same model by Newton's method.
cuts_last <- function(x) unname(c(x[-(1:2)], x[1:2]))
f <- Sat ~ Infl + Type + Cont + offset(shift)
tight <- clm.control(gradTol = 1e-11, relTol = 1e-13)
for (link in c("logit", "probit", "cloglog", "loglog")) {
  p <- polr(f, people, method = sub("logit", "logistic", link), control = list(reltol = 1e-15))
  m <- clm(f, data = people, link = link, control = tight)
  out$ordinal[[link]] <- list(
    polr = unname(c(coef(p), p$zeta)), coef = cuts_last(coef(m)), se = cuts_last(errors(vcov(m))),
    llf = c(logLik(m)), llnull = c(logLik(clm(Sat ~ offset(shift), data = people, link = link))))
}
f <- Sat ~ Infl + Type + Cont
p <- polr(f, people, Hess = TRUE, control = list(reltol = 1e-15))
m <- clm(f, data = people, control = tight)
predicted <- predict(m, new[c("Infl", "Type", "Cont")], se.fit = TRUE, interval = TRUE)
# The score and information of the model with slopes for each cut, at the fit with equal ones.
general <- clm(Sat ~ 1, nominal = ~ Infl + Type + Cont, data = people, doFit = FALSE)
general$par <- c(m$alpha, rep(-m$beta, each = 2))
invisible(general$clm.nll(general))
score <- c(general$clm.grad(general))
out$proportional_odds <- list(
  probs = rows(predicted$fit), probs_se = rows(predicted$se.fit), probs_low = rows(predicted$lwr),
  anova = Anova(p)[["LR Chisq"]], cluster = errors(vcovCL(p, people$block, type = "HC1")),
  profile = rows(confint(m)), score_test = c(score %*% solve(general$clm.hess(general), score)))

# Counts
d <- bioChemists
d$mar <- factor(as.character(d$mar))
d$w <- seq_len(nrow(d)) %% 3 + 1
d$block <- seq_len(nrow(d)) %% 50
fits <- list(
  plain = art ~ fem + kid5 + ment | ment,
  same_terms = art ~ fem + ment + offset(log(phd) / 4),
  offsets = art ~ mar + ment + offset(log(phd)) | kid5 + offset(-ment / 10))
for (model in c("zeroinfl", "hurdle")) for (dist in c("poisson", "negbin")) for (name in names(fits)) {
  control <- get(paste0(model, ".control"))(reltol = 1e-16)
  # With weights, pscl stops short of the optimum in theta, so it gets the rows repeated.
  repeated <- d[rep(seq_len(nrow(d)), if (name == "offsets") d$w else 1), ]
  m <- do.call(model, list(fits[[name]], repeated, dist = dist, control = control))
  theta <- unname(m$theta)
  found <- list(
    coef = unname(c(coef(m), 1 / theta)),
    se = unname(c(errors(vcov(m)), m$SE.logtheta / theta)), llf = c(logLik(m)), aic = AIC(m),
    mean = unname(predict(m, d[c(1, 400, 900), ])))
  if (name == "plain") found <- c(found, list(
    pearson = unname(residuals(m, "pearson")[c(1, 400, 900)]),
    probs = rows(predict(m, d[c(1, 400, 900), ], "prob", at = 0:2)),
    llnull = c(logLik(do.call(model, list(art ~ 1, d, dist = dist, control = control))))))
  if (name == "plain" && dist == "poisson") {
    slopes <- avg_slopes(m, variables = "ment")
    found <- c(found, list(cluster = errors(vcovCL(m, d$block, type = "HC1")),
                           slope = c(slopes$estimate, slopes$std.error)))
  }
  out[[model]][[dist]][[name]] <- found
}
write_json(out, commandArgs(TRUE)[1], digits = I(12), auto_unbox = TRUE)
