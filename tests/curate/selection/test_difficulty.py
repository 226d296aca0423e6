from tests.curate.samples import make_row_record, make_rows


def test_difficulty_order_sorts_by_op_count_then_traced_ops_then_flops(runner):
    rows = [*make_rows(4), *make_rows(1, prefix="one", n_ops=1)]
    records = [
        make_row_record(row, profile={"traced_ops": traced_op_count, "flops": flops})
        for row, (traced_op_count, flops) in zip(
            rows[1:], [(5, 1), (2, 900), (2, 100), (9, 9999)], strict=True
        )
    ]
    assert runner.select_ids(rows, records, order="easy-first") == ["one0", "t3", "t2", "t1", "t0"]
    assert runner.select_ids(rows, records, order="hard-first") == ["t1", "t2", "t3", "t0", "one0"]
