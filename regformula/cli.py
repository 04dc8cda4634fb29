"""The command: arguments in, a table out."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

import regformula as rf
from regformula import scoring
from regformula.core.capabilities import GroupEffects
from regformula.data.opening import open_source
from regformula.formula.several import several
from regformula.interface.functions import expect_clusters
from regformula.interface.model import fit_of
from regformula.interface.options import WEIGHTS
from regformula.saving.file import replace_file

_MODELS = (
    "ols wls partitioned polynomial iv quantreg rlm logit probit poisson glm mnlogit ordinal "
    "negativebinomial zeroinfl hurdle tobit survreg coxph mixedlm mixedglm lasso ridge betareg "
    "gam conditional_logit"
).split()
# The options that only some models take. Without --model, such an option implies the first.
_OWNERS = {
    "family": ["glm", "zeroinfl", "hurdle", "mixedglm", "lasso", "ridge", "gam"],
    "link": ["glm", "ordinal", "mixedglm", "gam"],
    "var_power": ["glm", "gam"],
    "controls": ["partitioned"],
    "degree": ["polynomial"],
    "q": ["quantreg"],
    "left": ["tobit"],
    "right": ["tobit"],
    "dist": ["survreg"],
    "ties": ["coxph"],
}
_EXAMPLES = """examples:
  regformula "body_mass_g ~ flipper_length_mm + species" penguins
  regformula "died ~ age + sex" patients.csv --model logit --cov-type HC1
  regformula "sales ~ price" "sales/*.parquet" --cluster store --format json
  regformula "sales ~ price + store" past.csv --save model.json
  regformula score model.json new.csv --output scores.csv    (see: regformula score --help)
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"regformula: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="regformula",
        description="Fit a regression and print its summary.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("formula", metavar="FORMULA", help='such as "y ~ x + C(g)"')
    add(
        "data",
        metavar="DATA",
        help="a text, Excel, Parquet, Feather, Stata, SPSS or JSON Lines file, a folder or a glob "
        "of them, or a data set's name",
    )
    add(
        "--model",
        choices=_MODELS,
        metavar="MODEL",
        help=f"one of {', '.join(_MODELS)}; by default ols, or what other options imply",
    )
    add("--family", help="a GLM's family, such as binomial, poisson or gamma")
    add("--link", help="a GLM's link, such as log")
    add("--var-power", type=float, metavar="P", help="the power of a Tweedie family's variance")
    add("--controls", metavar="TERMS", help="the controls of a partitioned model")
    add(
        "--degree",
        type=lambda v: int(v) if v.isdigit() else v,
        help="a polynomial's degree, or aic, bic or loocv",
    )
    add("--q", type=float, action="append", help="the quantile to fit; repeat it for several")
    add("--left", type=float, help="a tobit model's lower limit: 0 by default, and =-inf for none")
    add("--right", type=float, help="its upper limit")
    add("--dist", help="the distribution of survreg, such as weibull or lognormal")
    add("--ties", choices=["efron", "breslow"], help="how coxph counts tied events")
    add("--weights", metavar="COLUMN", help="inverse variances, trials or exposures")
    add("--var-weights", metavar="COLUMN", help="inverse variances, whatever the response")
    add("--freq-weights", metavar="COLUMN", help="how many times each row counts")
    add("--sampling-weights", metavar="COLUMN", help="a survey's weights: inverse probabilities")
    add("--subset", metavar="CONDITION", help='the rows to use, such as "age > 30"')
    add("--panel", metavar="UNIT+TIME", help="the columns that place each row, for lags and HAC")
    add(
        "--cluster",
        metavar="COLUMN",
        action="append",
        help="cluster the errors; twice for two ways",
    )
    add("--cov-type", "--cov", metavar="TYPE", help="such as HC1, HC3, CR2, HAC or bootstrap")
    add("--firth", action="store_true", help="use Firth's penalty in a binomial or Poisson model")
    add("--format", choices=["text", "html", "latex", "markdown", "json"], default="text")
    add("--save", metavar="FILE", help="also save the model, for rf.load or regformula score")
    add("--version", action="version", version=f"regformula {rf.__version__}")
    return parser


def _score_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="regformula score", description="Predict each row of a file, and write CSV."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file that --save or save() wrote")
    add("data", metavar="DATA", help="the rows to predict, in any format that a fit reads")
    add("--output", metavar="FILE", help="where to write; by default, the standard output")
    add("--keep", metavar="COLUMN", action="append", help="a column to copy; by default, all")
    add("--which", default="mean", help="what to predict, such as mean or linear")
    add("--groups", action="store_true", help="add a mixed model's effects of each row's groups")
    add(
        "--unseen",
        choices=["raise", "nan"],
        default="raise",
        help="for a level that was not fitted: stop, or leave the prediction empty",
    )
    return parser


def _score(args: argparse.Namespace) -> None:
    result, data = rf.load(args.model), _data(args.data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rf.RegressionWarning)
        table = scoring.scored(result, data, args.keep, args.which, args.groups, args.unseen)
    for warning in caught:
        _write(f"regformula: warning: {warning.message}", sys.stderr)
    text = scoring.as_csv(table)
    if args.output:
        _check_is_not_input(args.output, args.model, args.data)
        # Without the byte-order mark, Excel would not read it as UTF-8.
        replace_file(args.output, text.encode("utf-8-sig"))
    else:
        sys.stdout.buffer.write(text.encode("utf-8"))


def _check_is_not_input(output: str, *inputs: str) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise rf.Error(f"{output!r} is also read, so it would be lost. Write to another file.")


def _data(name: str) -> Any:
    """Return the data set of a name, or else the name itself, as a path."""
    is_data_set = name == "penguins" or "::" in name
    return rf.datasets.load(name) if is_data_set and not os.path.exists(name) else name


def _run(args: argparse.Namespace) -> str:
    options = {
        k: v for k in (*_OWNERS, *WEIGHTS, "subset", "panel") if (v := getattr(args, k)) is not None
    }
    model = args.model or next((_OWNERS[k][0] for k in _OWNERS if k in options), "ols")
    for option in options.keys() & _OWNERS:
        if model not in _OWNERS[option]:
            owners = " or ".join(_OWNERS[option])
            raise rf.Error(f"--{option.replace('_', '-')} goes with --model {owners}, not {model}.")
    if (
        needed := {"wls": "weights", "partitioned": "controls"}.get(model)
    ) and needed not in options:
        raise rf.Error(f"--model {model} needs --{needed}.")
    if (
        (args.family or "").lower() == "tweedie"
        and model in _OWNERS["var_power"]
        and args.var_power is None
    ):
        raise rf.Error("--family tweedie needs its variance's power, such as --var-power 1.5.")
    if args.firth and model not in ("logit", "probit", "poisson", "glm"):
        raise rf.Error("--firth is for binomial and Poisson models.")
    settings: dict[str, Any] = {"method": "firth"} if args.firth else {}
    if levels := options.pop("q", None):
        settings["q"] = levels if len(levels) > 1 else levels[0]
    if several(args.formula):
        raise rf.Error("The command fits one formula. Run it once for each.")
    naming_columns = [args.formula, args.controls, args.subset, *(args.cluster or [])]
    naming_columns += [options.get(name) for name in WEIGHTS]
    data = open_source(_data(args.data), " ".join(filter(None, naming_columns)))
    expect_clusters(data, args.cluster or [])
    made = getattr(rf, model)(args.formula, data, env={}, **options)
    result = made.fit(cov_type=args.cov_type, cluster=args.cluster, **settings)
    if args.save:
        _check_is_not_input(args.save, args.data)
        result.save(args.save)
    summary = result.summary2()
    if args.format != "json":
        return str(getattr(summary, f"as_{args.format}")())
    parts = {"coefficients": result.tidy().T, "statistics": result.glance().iloc[0]}
    if fit_of(result).find(GroupEffects):
        variances = result.variances()
        labels = [f"{term} | {group}" if term else group for group, term in variances.index]
        parts["variances"] = variances.set_axis(labels).T
    tables = {
        key: json.loads(json.dumps(part.to_dict()), parse_constant=_unbounded)
        for key, part in parts.items()
    }
    return json.dumps(
        {"formula": args.formula, "cov_type": result.cov_type, **tables, "notes": summary.notes},
        indent=2,
    )


def _unbounded(constant: str) -> str | None:
    """Return what stands for NaN or an infinity, which JSON lacks."""
    return None if constant == "NaN" else constant


def _write(text: str, stream: TextIO | None, escapes: str = "backslashreplace") -> None:
    """Print text, with an escape for each character that the stream's encoding lacks."""
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, escapes).decode(encoding), file=stream)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["score"]:
            _score(_score_parser().parse_args(words[1:]))
            return 0
        args = _parser().parse_args(words)
        # The summary's notes say the same.
        with warnings.catch_warnings(action="ignore", category=rf.RegressionWarning):
            escapes = "xmlcharrefreplace" if args.format == "html" else "backslashreplace"
            _write(_run(args), sys.stdout, escapes)
    except (rf.Error, ImportError) as error:
        message, *pointer = str(error).splitlines()
        if len(pointer) == 2:
            message += f" At: {pointer[0][pointer[1].index('^') :] or 'the end'}"
        _write(f"regformula: error: {message}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        _write("regformula: interrupted", sys.stderr)
        return 130
    return 0
