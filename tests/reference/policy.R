# Writes policy.json and policy.csv: staggered adoption, absorbed slopes, selection and Hausman.
# Run from this folder: Rscript policy.R
suppressMessages({library(fixest); library(jsonlite); library(numDeriv); library(lme4)})
set.seed(1)
d <- base_stagg[, c("id", "year", "year_treated", "time_to_treatment", "x1", "y")]
d <- d[-sample(nrow(d), 60), ]
d$w <- round(runif(nrow(d), 0.5, 2), 2)
d$z <- round(rnorm(nrow(d)), 3)
d$x1 <- round(d$x1, 4); d$y <- round(d$y, 4)
d$n <- rpois(nrow(d), exp(2 + 0.1 * d$y))
d$region <- d$id %% 7
d$seen <- as.integer(0.3 + d$z + 0.3 * d$x1 + (u <- rnorm(nrow(d))) > 0)
d$wage <- ifelse(d$seen == 1, round(1 + 0.5 * d$x1 + 1.2 * u + rnorm(nrow(d)), 4), NA)
write.csv(d, "policy.csv", row.names = FALSE, na = "")

table_of <- function(t) list(names = I(rownames(t)), coef = I(unname(t[, 1])), se = I(unname(t[, 2])))
averages <- function(fit) lapply(c(overall = "att", period = "period", cohort = "cohort"), function(by) {
  t <- coeftable(summary(fit, agg = by)); table_of(t[rownames(t) != "x1", , drop = FALSE])
})
f <- y ~ x1 + sunab(year_treated, year) | id + year
sunab <- list(
  linear = averages(feols(f, d, cluster = ~id)),
  weighted = averages(feols(f, d, cluster = ~id, weights = ~w)),
  references = averages(feols(y ~ x1 + sunab(year_treated, year, ref.c = 10, ref.p = c(-1, -2)) | id + year, d, cluster = ~id)),
  poisson = averages(fepois(n ~ x1 + sunab(year_treated, year) | id + year, d, cluster = ~id, glm.tol = 1e-12, fixef.tol = 1e-10))
)

# The coefficients and classical standard errors of the same models with dummies.
dummies <- c(
  "id[year] + year" = "factor(id) * year + factor(year)",
  "id[year, z]" = "factor(id) * (year + z)",
  "id[[z]] + year" = "factor(id):z + factor(year)",
  "id + region[year]" = "factor(id) + factor(region) * year",
  "id[year] + year[z]" = "factor(id) * year + factor(year) * z",
  "id[[z]]" = "factor(id):z"
)
slopes <- lapply(setNames(nm = names(dummies)), function(fe) {
  linear <- lm(as.formula(paste("y ~ x1 +", dummies[[fe]])), d, weights = w)
  counts <- glm(as.formula(paste("n ~ x1 +", dummies[[fe]])), poisson, d, control = list(epsilon = 1e-12))
  absorbed <- feols(as.formula(paste("y ~ x1 |", fe)), d, weights = ~w, cluster = ~id, fixef.tol = 1e-10)
  list(linear = unname(coef(summary(linear))["x1", 1:2]), df = linear$df.residual, fitted = unname(head(fitted(linear))),
       poisson = unname(coef(summary(counts))["x1", 1:2]), clustered = unname(coeftable(absorbed)["x1", 1:2]),
       counted = attr(vcov(absorbed, attr = TRUE), "df.K"))
})
early <- d[d$year < d$year_treated, ]
kept <- feols(y ~ x1 | id + year, early, fixef.rm = "none", cluster = ~id, fixef.tol = 1e-10)
singletons <- list(nobs = nobs(kept), x1 = unname(coeftable(kept)["x1", 1:2]),
                   imputed = mean((d$y - predict(kept, d))[d$year >= d$year_treated], na.rm = TRUE))

# Heckman's model from the textbook's equations (Greene, "Econometric Analysis", section 19.5).
X <- cbind(1, d$x1); Z <- cbind(1, d$x1, d$z); s <- d$seen == 1
loglik <- function(p) {
  e <- (d$wage - X %*% p[1:2]) / p[6]; index <- Z %*% p[3:5]
  sum(ifelse(s, dnorm(e, log = TRUE) - log(p[6]) + pnorm((index + p[7] * e) / sqrt(1 - p[7]^2), log.p = TRUE), pnorm(-index, log.p = TRUE)))
}
p <- optim(c(1, 0.5, 0.3, 0.3, 1, 1.5, 0.75), loglik, control = list(fnscale = -1, maxit = 5000))$par
for (i in 1:4) p <- p - solve(H <- hessian(loglik, p, method.args = list(d = 0.01)), grad(loglik, p))
gamma <- coef(glm(seen ~ x1 + z, binomial("probit"), d, control = list(epsilon = 1e-14)))
V <- solve(-hessian(function(g) sum(pnorm((2 * s - 1) * Z %*% g, log.p = TRUE)), gamma))
index <- drop(Z %*% gamma)[s]; mills <- dnorm(index) / pnorm(index); delta <- mills * (mills + index)
W <- cbind(X[s, ], mills); second <- lm.fit(W, d$wage[s]); b <- second$coefficients
sigma2 <- mean(second$residuals^2) + b[3]^2 * mean(delta); rho2 <- b[3]^2 / sigma2
F <- t(W * delta) %*% Z[s, ]; B <- solve(crossprod(W))
cov <- sigma2 * B %*% (t(W * (1 - rho2 * delta)) %*% W + rho2 * F %*% V %*% t(F)) %*% B
heckman <- list(
  ml = list(coef = p, se = sqrt(diag(solve(-H))), llf = loglik(p)),
  twostep = list(coef = unname(c(b[1:2], gamma, b[3])), se = unname(sqrt(c(diag(cov)[1:2], diag(V), cov[3, 3]))))
)

fixed <- feols(y ~ x1 + z | id, d, vcov = "iid"); random <- lmer(y ~ x1 + z + (1 | id), d)
gap <- coef(fixed) - fixef(random)[-1]
hausman <- drop(gap %*% solve(vcov(fixed) * sigma(random)^2 / (deviance(fixed) / degrees_freedom(fixed, "resid")) - as.matrix(vcov(random))[-1, -1], gap))

write_json(list(sunab = sunab, slopes = slopes, singletons = singletons, heckman = heckman, hausman = hausman),
           "policy.json", digits = 12, auto_unbox = TRUE)
