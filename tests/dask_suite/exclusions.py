"""The tests of Dask's that Redpoll does not pass, and why. Each of them must fail."""

EXCLUDED = {
    "tests/test_order.py::test_use_structure_not_keys": (
        "Incidental order. Its peak holds; it then allows two exact orders, and ours is a third."
    ),
    "tests/test_order.py::test_terminal_node_backtrack": (
        "Incidental order. Of two equal halves it wants the left first; ours finishes the right."
    ),
    "tests/test_order.py::test_gh_3055_explicit": (
        "Incidental order. Its peak holds; it then pins the order in which three inputs are loaded."
    ),
}
