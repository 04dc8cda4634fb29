# Makes selection.json: Rscript tests/reference/selection.R tests/reference/selection.json
library(MASS); library(splines); library(jsonlite)
births <- transform(birthwt, race = factor(race))
chosen <- function(fit) list(terms = attr(terms(fit), "term.labels"), loglik = as.numeric(logLik(fit)))
linear <- lm(bwt ~ (age + lwt + smoke)^2 + race + ptl + ht + ui + ftv, births)
logit <- glm(low ~ age * smoke + lwt + race + ptl + ht + ui + ftv, binomial, births)
steps <- list(
  aic = chosen(step(linear, trace = 0)),
  bic = chosen(step(linear, k = log(nrow(births)), trace = 0)),
  forward = chosen(step(lm(bwt ~ 1, births), formula(linear), direction = "forward", trace = 0)),
  logit = chosen(step(logit, trace = 0))
)
fold <- seq_len(nrow(births)) %% 5
by_fold <- function(formula, family, loss) sapply(0:4, function(k) {
  fit <- glm(formula, family, births[fold != k, ], control = glm.control(1e-14))
  loss(births[fold == k, ], predict(fit, births[fold == k, ], type = "response"))
})
folds <- list(
  rmse = by_fold(bwt ~ ns(lwt, 3) + race, gaussian, function(d, p) sqrt(mean((d$bwt - p)^2))),
  log_loss = by_fold(low ~ scale(lwt) + race, binomial, function(d, p) -mean(dbinom(d$low, 1, p, TRUE)))
)
profile <- boxcox(Volume ~ log(Height) + log(Girth), data = trees, lambda = seq(-0.5, 0.5, 1e-5),
                  plotit = FALSE)
inside <- profile$x[profile$y > max(profile$y) - qchisq(0.95, 1) / 2]
power <- c(profile$x[which.max(profile$y)], range(inside))
standardized <- summary(lm(scale(bwt) ~ scale(lwt) + scale(smoke), births))$coefficients[-1, 1:2]
write_json(list(steps = steps, folds = folds, boxcox = power, standardized = unname(standardized)),
           commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE)
