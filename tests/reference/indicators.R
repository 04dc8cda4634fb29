# Coefficients of i() terms, from fixest. Run in this folder: Rscript indicators.R
library(fixest)
row <- 0:199
d <- data.frame(id = row %/% 5, t = row %% 5 - 2, x = sin(row^2), g = c("a", "b", "c")[row %% 3 + 1])
d$tr <- d$id %% 2 == 1
d$k <- d$id %% 2
d$half <- d$t / 2
d$y <- cos(row^2 / 7) + d$x + d$tr * pmax(d$t, 0)
terms <- c(
  "i(t)", "0 + i(t) + i(g)", "i(t) | id", "i(t, x)", "i(t, log(2 + x), ref = TRUE)", "i(tr)", "i(half)",
  "i(t, tr, ref = -1) + x | id + t", "i(t, k, ref = c(-2, -1)) | id + t", "i(t, x, 0)", "i(g, 'b')",
  "i(t, keep = 0:1)", "i(t, g)", "i(t, g, ref = 0, ref2 = 'a')", "i(t, i.k, ref = 0)", "x:i(t)",
  "0 + i(t, ref = 0) + i(g, x, keep = 'b')"
)
fits <- lapply(terms, function(term) {
  fit <- feols(as.formula(paste("y ~", term)), d, vcov = "iid")
  list(names = I(names(coef(fit))), coef = I(unname(coef(fit))), se = I(as.vector(se(fit))))
})
jsonlite::write_json(setNames(fits, terms), "indicators.json", digits = 12)
