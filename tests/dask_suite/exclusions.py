"""The tests of Dask's that Redpoll does not pass, and why. Each of them must fail."""

EXCLUDED = {
    "tests/test_order.py::test_favor_longest_critical_path[abcde]": (
        "Incidental order. Ours runs the two short branches first, and keeps 1 result, not 2."
    ),
    "tests/test_order.py::test_use_structure_not_keys": (
        "Incidental order. Its peak holds; it then allows two exact orders, and ours is a third."
    ),
    "tests/test_order.py::test_terminal_node_backtrack": (
        "Incidental order. Of two equal halves it wants the left first; ours finishes the right."
    ),
    "tests/test_order.py::test_array_vs_dataframe": (
        "Incidental order. It wants a peak of exactly 38, and ours is 35."
    ),
    "tests/test_order.py::test_gh_3055_explicit": (
        "Incidental order. Its peak holds; it then pins the order in which three inputs are loaded."
    ),
}
