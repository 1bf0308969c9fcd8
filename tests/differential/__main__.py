"""Compare forkpoint with LangGraph on generated cases.

PYTHONPATH=tests python -m differential --cases 5000        a tally by outcome
PYTHONPATH=tests python -m differential --show 17 --shrink  one seed, cut down and explained

With --plugged, both sides run on LangGraph's engine, and it is the savers that are compared.
"""

import argparse
import ast
import sys
from collections import Counter, defaultdict

from differential import plugged
from differential.comparing import judge
from differential.generation import generate
from differential.shrinking import shrink


def tally(seeds, is_plugged):
    outcomes, excused, compared = defaultdict(list), Counter(), 0
    for seed in seeds:
        try:
            verdict = _judge(seed, is_plugged)
        except Exception as error:
            outcomes[f"THE TEST ITSELF FAILED: {error!r}"].append(seed)
            continue
        outcomes[verdict.outcome].append(seed)
        excused += verdict.excused
        compared += verdict.compared
        if verdict.found:
            print(f"seed {seed}: {verdict.outcome}", file=sys.stderr)
    print(f"{len(seeds)} cases, {compared} actions compared")
    for outcome, found in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        examples = "" if outcome.startswith("same") else f"  (seeds {found[:8]})"
        print(f"{len(found):6}  {outcome}{examples}")
    print("Known differences, by the number of actions that met them:")
    for rule, count in excused.most_common():
        print(f"{count:6}  {rule}")
    return all(outcome.startswith("same") for outcome in outcomes)


def _case(given):
    return generate(given) if isinstance(given, int) else given


def _judge(given, is_plugged):
    if is_plugged:
        return plugged.judge(_case(given), *plugged.variant(given if isinstance(given, int) else 0))
    return judge(_case(given))


def show(given, is_plugged, shrinking, width):
    case, verdict = _case(given), _judge(given, is_plugged)
    if shrinking and verdict.found:
        case = shrink(case, verdict.outcome)
        verdict = judge(case)
    print(f"{verdict.outcome}\n{case}")
    for step, view, _ in verdict.story:
        given = {k: v for k, v in vars(step).items() if k not in ("action", "tag") and v != ""}
        print("  >", *(v if k == "do" else f"{k}={v}" for k, v in given.items() if v is not None))
        print(f"      ran {view.ran}, next {isinstance(view.state, dict) and view.state['next']}")
    for path, *values in verdict.found[:3]:
        print("  at", *path)
        for engine, value in zip(("langgraph", "forkpoint"), _unshared(*values), strict=True):
            print(f"    {engine}: {value!s:.{width}}")
    return not verdict.found


def _unshared(reference, ours):
    if isinstance(reference, list) and isinstance(ours, list):
        return [
            f"{len(own)} items, only here: {[item for item in own if item not in other]}"
            for own, other in ((reference, ours), (ours, reference))
        ]
    return reference, ours


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=200, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", nargs="+", type=ast.literal_eval, help="seeds, or printed cases")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--plugged", action="store_true", help="ForkpointSaver against InMemorySaver")
    ways.add_argument("--shrink", action="store_true", help="cut down what --show shows")
    parser.add_argument("--width", type=int, default=500, help="characters to show of a value")
    options = parser.parse_args()
    if not options.show:
        return tally(range(options.first, options.first + options.cases), options.plugged)
    agreed = [show(given, options.plugged, options.shrink, options.width) for given in options.show]
    return all(agreed)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
