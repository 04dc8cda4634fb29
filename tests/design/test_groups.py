"""Rows sorted into their groups."""

import numpy as np

from regformula.design.groups import WholeGroups


def test_each_group_comes_whole_and_in_order_with_those_of_its_size():
    groups = WholeGroups.of(np.array([3, 0, 3, 1, 0, 0, 4, 4]), np.array([2, 9, 1, 5, 7, 8, 0, 1]))
    assert [batch.tolist() for batch in groups.batches] == [[[3]], [[2, 0], [6, 7]], [[4, 5, 1]]]
    assert groups.numbers.tolist() == [0, 1, 1, 2, 2, 3, 3, 3]
