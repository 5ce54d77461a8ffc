import re

from stedit.imaging.loading import encode_png
from stedit.reporting.run_report import write_report
from stedit.runs.history import History, StepLog
from stedit.runs.results import Evaluation, ExampleEdit
from tests.support import create_evaluation_result, record_run, render_sign


def test_report_is_self_contained_and_escapes_html(store):
    run, png = record_run(store, "mine"), encode_png(render_sign()[0])
    example = ExampleEdit(before=png, after=png, truth=png, wanted="<script>", read='"><b>')
    run.save_evaluation(Evaluation(scores=create_evaluation_result(0.875), examples=[example]))
    run.save_history(
        History(logs=[StepLog(step=1, loss=1, learning_rate=1, samples_per_second=1, data_wait=0)])
    )
    write_report(store, run)

    page = run.report.read_bytes().decode()
    assert "0.875" in page and "&lt;script&gt;" in page
    assert "<script" not in page and "<b>" not in page
    sources = re.findall(r'(?:src|href)="([^;"]*)', page)
    assert sources == ["data:image/svg+xml"] + 3 * ["data:image/png"]
