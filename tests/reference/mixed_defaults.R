# Mixed models in which a default matters: quadrature, || with a factor, and tests between families.
suppressMessages({library(lmerTest); library(jsonlite)})
exact <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-13)

set.seed(1)
pairs <- data.frame(id = rep(1:250, each = 2), x = round(rnorm(500), 1))
pairs$y <- rbinom(500, 1, plogis(-3 + pairs$x + 2.5 * rnorm(250)[pairs$id]))
binary <- function(points) glmer(y ~ x + (1 | id), pairs, binomial, nAGQ = points, control = exact)
by_quadrature <- binary(60)

machines <- as.data.frame(nlme::Machines)[(0:53) %% 7 != 0, ]
machines$B <- 1 * (machines$Machine == "B")
machines$C <- 1 * (machines$Machine == "C")
uncorrelated <- lmer(score ~ Machine + (B + C || Worker), machines)
machines$x <- seq_len(nrow(machines)) %% 4
additive <- anova(lmer(score ~ Machine + x + (Machine | Worker), machines), type = 3)

# MASS has corrected one count since the copy that the tests load was made.
visits <- transform(MASS::epil, y = replace(y, 31, 21))
poisson <- glmer(y ~ lbase + (1 | subject), visits, poisson, control = exact)
negative <- glmer.nb(y ~ lbase + (1 | subject), visits, control = exact)
plain <- logLik(MASS::glm.nb(y ~ lbase, visits)) - logLik(glm(y ~ lbase, "poisson", visits))

write_json(
  list(
    pairs = list(
      data = as.list(pairs), laplace = fixef(binary(1)), params = fixef(by_quadrature),
      bse = sqrt(diag(as.matrix(vcov(by_quadrature))))
    ),
    machines = list(
      data = as.list(machines[c("score", "Machine", "Worker", "x")]),
      std_dev = as.data.frame(VarCorr(uncorrelated))$sdcor, llf = c(logLik(uncorrelated)),
      fitted = unname(fitted(uncorrelated)), df = additive$DenDF
    ),
    ratios = list(mixed = 2 * c(logLik(negative) - logLik(poisson)), plain = 2 * c(plain))
  ),
  "mixed_defaults.json", auto_unbox = TRUE, digits = NA
)
