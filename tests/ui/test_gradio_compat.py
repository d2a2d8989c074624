"""What ui/compat.py relies on. A failure here names the internal that Gradio has moved."""

import pytest

gr = pytest.importorskip("gradio")
compat = pytest.importorskip("lowmem_ui.ui.compat")


def test_gradios_context_holds_the_blocks_that_are_being_built():
    with gr.Blocks(analytics_enabled=False) as blocks, gr.Row():
        assert compat.enclosing_blocks() is blocks


def test_gradios_app_takes_a_route_ahead_of_its_own():
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient

    with gr.Blocks(analytics_enabled=False) as blocks:
        gr.HTML()
    compat.add_route(blocks, Route("/ours", lambda request: PlainTextResponse("ours")))
    assert TestClient(blocks.app).get("/ours").text == "ours"


def test_gradio_serves_files_and_proxies_only_by_the_routes_that_we_block():
    with gr.Blocks(analytics_enabled=False) as blocks:
        gr.HTML()
    paths = [path for path in blocks.app.openapi()["paths"] if "/file" in path or "/proxy" in path]
    assert paths
    assert [path for path in paths if not compat.FILE_ROUTE.search(path)] == []
