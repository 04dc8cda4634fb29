# Reference values for nls and betareg: Rscript tests/reference/nonlinear.R, from the project's root.
suppressMessages({library(jsonlite); library(sandwich); library(betareg)})
tight <- nls.control(tol = 1e-7, maxiter = 500, warnOnly = TRUE)
table_of <- function(fit) unname(coef(summary(fit))[, 1:2])
curve <- function(formula, data) {
  parsed <- as.formula(formula)
  list(formula = formula, data = as.list(data[intersect(all.vars(parsed), names(data))]),
       table = table_of(nls(parsed, data, coef(nls(parsed, data)), tight)))
}
dnase <- DNase[DNase$Run == 1, ]
chick <- ChickWeight[ChickWeight$Chick == 6 & ChickWeight$Time > 0, ]
curves <- list(
  SSlogis = curve("density ~ SSlogis(log(conc), Asym, xmid, scal)", dnase),
  SSfpl = curve("density ~ SSfpl(log(conc), A, B, xmid, scal)", dnase),
  SSmicmen = curve("rate ~ SSmicmen(conc, Vm, K)", Puromycin),
  SSasymp = curve("height ~ SSasymp(age, Asym, R0, lrc)", Loblolly[Loblolly$Seed == "329", ]),
  SSasympOff = curve("uptake ~ SSasympOff(conc, Asym, lrc, c0)", CO2[CO2$Plant == "Qn1", ]),
  SSasympOrig = curve("demand ~ SSasympOrig(Time, Asym, lrc)", BOD),
  SSbiexp = curve("conc ~ SSbiexp(time, A1, lrc1, A2, lrc2)", Indometh[Indometh$Subject == 1, ]),
  SSgompertz = curve("density ~ SSgompertz(log(conc), Asym, b2, b3)", dnase),
  SSweibull = curve("weight ~ SSweibull(Time, Asym, Drop, lrc, pwr)", chick),
  SSfol = curve("conc ~ SSfol(Dose, Time, lKe, lKa, lCl)", Theoph[Theoph$Subject == 1, ])
)

start <- list(Vm = 200, K = 0.05)
plain <- nls(rate ~ Vm * conc / (K + conc), Puromycin, start, tight)
weighted <- nls(rate ~ Vm * conc / (K + conc), Puromycin, start, tight, weights = 1 / sqrt(conc))
by_state <- nls(rate ~ (Vm + extra * (state == "treated")) * conc / (K + conc), Puromycin,
                c(start, extra = 0), tight)
bounded <- nls(rate ~ Vm * conc / (K + conc), Puromycin, list(Vm = 200, K = 0.2),
               algorithm = "port", lower = c(0, 0.1))
puromycin <- list(
  plain = table_of(plain), weighted = table_of(weighted), bounded = table_of(bounded),
  llf = c(logLik(plain), logLik(weighted)), hc0 = unname(sqrt(diag(sandwich(weighted)))),
  profile = unname(suppressMessages(confint(plain))),
  f_test = unlist(anova(plain, by_state)[2, c("F value", "Pr(>F)")], use.names = FALSE)
)

data("FoodExpenditure")
beta_of <- function(fit) list(table = unname(cbind(coef(fit), sqrt(diag(vcov(fit))))), llf = c(logLik(fit)))
food <- list(
  data = as.list(FoodExpenditure),
  constant = beta_of(betareg(I(food / income) ~ income + persons | 1, FoodExpenditure)),
  varying = beta_of(betareg(I(food / income) ~ income + persons | persons, FoodExpenditure))
)
write_json(list(curves = curves, puromycin = puromycin, food = food),
           "tests/reference/nonlinear.json", digits = NA, auto_unbox = TRUE)
