# Makes absorbed_glm.json:
#   python tests/reference/export.py FOLDER
#   Rscript tests/reference/absorbed_glm.R FOLDER tests/reference/absorbed_glm.json
suppressPackageStartupMessages({library(fixest); library(jsonlite)})
args <- commandArgs(TRUE)
p <- read.csv(file.path(args[1], "panel.csv"), stringsAsFactors = TRUE, na.strings = "")
p$rare <- p$k %/% 9

case <- function(formula, family, link, weighted = FALSE) {
  m <- feglm(as.formula(formula), p, get(sub("gamma", "Gamma", family))(link), weights = if (weighted) ~w,
             glm.tol = 3e-13, glm.iter = 500, fixef.tol = 1e-11, notes = FALSE, warn = FALSE)
  # fixest's errors rest on the weights before its last step, so it starts again at its answer.
  kept <- p[obs(m), ]
  m <- feglm(as.formula(formula), kept, m$family, weights = if (weighted) ~w, etastart = m$linear.predictors,
             glm.tol = 3e-13, glm.iter = 500, fixef.tol = 1e-11, notes = FALSE, warn = FALSE)
  # The classical errors are those of glm() with dummies, without the factor (n - 1) / (n - K).
  kinds <- list(iid = iid ~ ssc(K.adj = FALSE), HC1 = "hetero", firm = ~firm, product = ~product, "state+year" = ~state + year)
  list(formula = formula, family = family, link = link, weighted = weighted, params = I(unname(coef(m))),
       nobs = nobs(m), deviance = deviance(m), llf = as.numeric(logLik(m)), fitted = head(fitted(m)),
       errors = lapply(kinds, function(v) I(as.numeric(se(m, vcov = v)))))
}
cases <- list(
  case("k ~ x + z | firm", "poisson", "log"),
  case("rare ~ x + z + g | firm + year", "poisson", "log"),
  case("rare ~ x + z + offset(log(pos)) | firm + year + product", "poisson", "log", TRUE),
  case("k ~ x + z | state^year", "quasipoisson", "log"),
  case("b ~ x + z | firm + year", "binomial", "logit"),
  case("b ~ x + z | firm + year", "binomial", "probit", TRUE),
  case("pos ~ x + z | firm + year", "gamma", "log")
)
versions <- list(R = as.character(getRversion()), fixest = as.character(packageVersion("fixest")))
writeLines(toJSON(list(versions = versions, cases = cases), digits = I(13), auto_unbox = TRUE, na = "null"), args[2])
