# Makes small.json, from fits to the twelve rows of samples.small():
#   Rscript tests/reference/small.R tests/reference/small.json
suppressPackageStartupMessages({
  library(splines); library(sandwich); library(car); library(logistf); library(jsonlite)
})
d <- data.frame(
  x = 1:12,
  z = c(2.5, 0.5, 3, 1.5, 4, 2, 5.5, 3.5, 1, 6, 4.5, 5),
  y = c(3.1, 2.4, 5.9, 4.2, 8.8, 6.1, 12.3, 10.4, 9, 17.6, 16.2, 19.9),
  g = strsplit("abcabcaabcab", "")[[1]],
  h = strsplit("uuvvuuvuvvuv", "")[[1]],
  b = c(0, 0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1),
  k = c(1, 0, 4, 2, 3, 7, 5, 9, 4, 12, 8, 15),
  t = c(1, 1, 2, 1, 2, 3, 2, 4, 1, 3, 2, 4),
  w = c(1, 2, 1, 3, 2, 1, 4, 1, 2, 5, 1, 3),
  cl = rep(1:4, each = 3))
tight <- glm.control(1e-15, 500)
# glm() reports the weights of its last but one step, so it is run again from its own solution.
exact_glm <- function(formula, family) {
  glm(formula, family, d, control = tight, start = coef(glm(formula, family, d, control = tight)))
}
errors <- function(v) sqrt(diag(v))
clustered <- function(m) errors(vcovCL(m, d[names(resid(m)), "cl"], type = "HC1"))
out <- list()

# Coefficients of lm(), by formula.
for (f in c("y ~ x", "y ~ z", "y ~ g", "y ~ x + z", "y ~ z + g", "y ~ x + I(x^2)", "y ~ scale(x)",
            "y ~ poly(x, 2)", "y ~ I(200 * x * w)")) out[[f]] <- coef(lm(as.formula(f), d))
out[["y ~ x + g without row 3"]] <- coef(lm(y ~ x + g, d[-3, ]))
out[["y ~ z + g without row 3"]] <- coef(lm(y ~ z + g, d[-3, ]))
out[["y ~ centred z without row 3"]] <- coef(lm(y ~ I(z - mean(z)), d[-3, ]))
out[["y ~ z > 3 without rows 5 and 10"]] <- coef(lm(y ~ I(z > 3), d[-c(5, 10), ]))
out[["y ~ g without level a"]] <- coef(lm(y ~ g, d[d$g != "a", ]))
out[["y ~ x weighted"]] <- coef(lm(y ~ x, d, weights = w))
out[["errors without the first four rows"]] <- errors(vcov(lm(y ~ x, d[-(1:4), ], weights = w)))

out[["line at 1 to 4"]] <- predict(lm(y ~ x, d), data.frame(x = 1:4))
out[["spline at 6 and 13"]] <- suppressWarnings(predict(lm(y ~ bs(x, df = 4), d), data.frame(x = c(6, 13))))
out[["rates of the last two rows"]] <- tail(fitted(exact_glm(k ~ x + offset(log(t)), poisson)), 2)

logit <- exact_glm(b ~ x, binomial)
out[["logit b ~ x"]] <- coef(logit)
out[["logit HC0 to HC3 of x"]] <- sapply(paste0("HC", 0:3), function(type) errors(vcovHC(logit, type))[["x"]])
firth <- logistf(x > 6 ~ x, d, pl = FALSE, control = logistf.control(maxit = 500, xconv = 1e-14, gconv = 1e-14, lconv = 1e-14))
out[["Firth x > 6 ~ x"]] <- coef(firth)
curved <- exact_glm(b ~ z + I(z^2), binomial)
out[["average slope of z"]] <- mean(dlogis(predict(curved)) * (coef(curved)[2] + 2 * coef(curved)[3] * d$z))

m <- lm(y ~ w, d)
error <- clustered(m)[["w"]]
out[["clustered error and p of w"]] <- c(error, 2 * pt(-abs(coef(m)[["w"]] / error), 3))
out[["clustered errors without row 3"]] <- clustered(lm(y ~ x, d[-3, ]))
m <- lm(y ~ x + z + g, d)
out[["x given z and g"]] <- coef(m)[["x"]]
out[["its error: classical, HC1, HC3, clustered"]] <- c(
  errors(vcov(m))[["x"]], errors(vcovHC(m, "HC1"))[["x"]], errors(vcovHC(m, "HC3"))[["x"]], clustered(m)[["x"]])

out[["type 1 of y ~ x + g"]] <- anova(lm(y ~ x + g, d))[1:2, "Sum Sq"]
sums <- list(g = contr.sum, h = contr.sum)
out[["type 3 of y ~ g * h"]] <- Anova(lm(y ~ g * h, d, contrasts = sums), type = 3)[2:4, "Sum Sq"]
out[["type 2 of y ~ g * h without row 6"]] <- suppressMessages(Anova(lm(y ~ g * h, d[-6, ])))[1:3, "Sum Sq"]
out[["p of adding w in the first ten rows"]] <- anova(lm(y ~ x, d[1:10, ]), lm(y ~ x + w, d[1:10, ]))[2, "Pr(>F)"]

writeLines(toJSON(lapply(out, unname), digits = I(15), auto_unbox = TRUE, pretty = TRUE), commandArgs(TRUE)[1])
