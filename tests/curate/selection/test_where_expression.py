import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.findings.records import Timing
from tests.curate.samples import make_gpu_environment, make_row_record, make_rows


@pytest.mark.parametrize(
    ("expression", "expected_ids"),
    [
        ("'torch.sin' in ops", ["t0"]),
        ("'torch.si' in ops or task_id.endswith('2')", ["t2"]),
        ("info.stars >= 2 and level == 'L2' and n_ops == 2", ["t2", "t3"]),
        ("any('cos' in op for op in ops)", ["t1"]),
        (
            "' '.join(ops).replace('torch.', '').ljust(9) == 'tanh sin ' and info.get('stars') % 2 == 0",
            ["t0"],
        ),
        ("peak_memory_gb < 1.5", ["t0", "t1"]),
        ("not peak_memory_gb < 1.5", ["t2"]),
        ("flops is None or peak_memory_bytes == 0", ["t0", "t3"]),
        ("eager_ms < 1.5", ["t0"]),
    ],
)
def test_where_retains_tasks_that_satisfy_expression(runner, expression, expected_ids):
    rows = [row | {"info": {"stars": index}} for index, row in enumerate(make_rows(4))]
    records = [
        make_row_record(
            rows[index],
            environment=make_gpu_environment(gpu_name),
            eager=Timing(median_us, 1, 9),
            profile={"peak_memory_bytes": index * 10**9},
        )
        for index, (gpu_name, median_us) in enumerate([("H100", 1000), ("H100", 2000), ("A10", 5)])
    ]
    assert runner.select_ids(rows, records, where=expression) == expected_ids


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("n_ops = 2", "Cannot parse --where"),
        ("level != 2", "compares text with a number"),
        ("level not in (1, 3)", "compares text with a number"),
        ("n_opps > 1", "Did you mean n_ops"),
        ("level == L2", "A string literal needs quotes"),
        ("level > 1", "fails on task t0"),
        ("__import__('os')", "not a column or measurement"),
        ("code.__class__", "uses an unsupported feature"),
        ("9 ** 9 ** 9", "exceeds a size limit on task t0"),
        ("999999 ** 999999", "exceeds a size limit"),
        ("len('a'.ljust(10**10)) > 1", "exceeds a size limit"),
        ("code.replace('', 'a' * 10**5)", "exceeds a size limit"),
        ("str(['a' * 10**5] * 10**5)", "exceeds a size limit"),
        ("'%10000000000d' % 1", "unsupported feature"),
        ("f'{1:10000000000}'", "unsupported feature"),
        ("n_ops.to_bytes(10**10, 'big')", "unsupported feature"),
        ("ops.pop()", "unsupported feature"),
        ("'mutant-pass' not in defects", "whose codes are: .*mutant-passes"),
        ("eager_ms > 1", "kcur verify --time"),
        ("flops > 1", "Run `kcur verify`"),
        ("pass_rate > 0", "--difficulty"),
    ],
)
def test_where_rejects_invalid_expression(runner, expression, expected_message):
    with pytest.raises(KcurError, match=expected_message):
        runner.select_ids(make_rows(2), where=expression)
