import pytest

from dspark_plugin.scheduler._options import Options
from dspark_plugin.support._errors import InputError


def test_defaults():
    assert (Options.parse({}).policy, Options.parse({"policy": "fixed"}).budget_fraction) == ("auto", 1)


def test_only_the_first_few_of_many_bad_options_are_named():
    with pytest.raises(InputError, match=r"unknown key 'k2' [^;]*; and 1,497 more$"):
        Options.parse({f"k{number}": 0 for number in range(1500)})


def test_a_fraction_alone_selects_fixed():
    assert Options.parse({"budget_fraction": 0.4}).policy == "fixed"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"polcy": "auto"}, "unknown key 'polcy'.*id you mean 'policy'"),
        ({"budget-fraction": 0.5}, "id you mean 'budget_fraction'"),
        ({"zzz": 1}, "budget_fraction, calibration, control, copy, draft_window, drafter_folder, learn, "),
        ({"min_user_tokens_per_s": 0}, "greater than 0"),
        ({"min_user_tokens_per_s": 9, "policy": "fixed"}, "needs policy 'auto'"),
        ({"policy": "cap_accept"}, "'auto', 'fixed', 'cap-accept' or 'plain'"),
        ({"budget_fraction": 1.5}, "'budget_fraction' is 1.5.*less than or equal to 1"),
        ({"budget_fraction": 0}, "greater than 0"),
        ({"budget_fraction": float("nan")}, "finite"),
        ({"budget_fraction": True}, "a number"),
        ({"policy": "auto", "budget_fraction": 0.5}, "set 'policy' to 'fixed'"),
        ({"profile": 3}, "'profile' is 3"),
        ("fixed", "expected an object"),
    ],
)
def test_a_bad_option_names_the_right_one(given, message):
    with pytest.raises(InputError, match=message):
        Options.parse(given)
