"""The review page's HTTP API, without a browser."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from fedmend.errors import ConflictError
from tests.support.pages import expire_leases, serve_review_page
from tests.support.review_sites import create_image_site
from tests.support.site_fixtures import OfflineSite

ANSWER_BODY = {"grant": "heart-1", "reader": "Reader A", "number": 1, "label": "yes"}


@pytest.fixture
def site(tmp_path):
    site = OfflineSite(tmp_path)
    site.offer_grant(30)
    return site


def create_client(url):
    address, token = url.split("#")
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=address, headers=headers, trust_env=False, timeout=60)


@pytest.fixture
def client(site):
    with serve_review_page(site) as url, create_client(url) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "body_overrides", "expected_status", "expected_error"),
    [
        ({"Authorization": "Bearer wrong"}, {}, 401, "open the link"),
        ({"Origin": "https://example.org"}, {}, 403, "other sites"),
        ({"Origin": "null"}, {}, 403, "other sites"),
        ({"Host": "localhost.example.org"}, {}, 403, "answers only as"),
        ({}, {"reader": "x" * 5_000}, 413, "4,096 bytes"),
        ({}, {"reader": " "}, 400, "needs a name"),
        ({}, {"label": "maybe"}, 400, "not a class"),
        ({}, {"label": [2]}, 400, "indices below 2"),
        ({}, {"label": [0, 1]}, 400, "one class"),
        ({}, {"number": 31}, 400, "cases 1 to 30"),
        ({}, {"number": 1 << 70}, 400, "less than"),
        ({}, {"grant": "heart-2"}, 404, "heart-1"),
    ],
)
def test_invalid_request_returns_error_and_saves_nothing(
    site, client, headers, body_overrides, expected_status, expected_error
):
    response = client.post("api/answer", json=ANSWER_BODY | body_overrides, headers=headers)

    assert response.status_code == expected_status
    assert expected_error in response.json()["error"]
    assert site.describe_grant()["unread"] == 30


def test_responses_disable_caching_and_external_resources(client):
    response = client.post("api/case", json={"grant": "heart-1", "reader": "a", "number": 1})
    policy = client.get("").headers["content-security-policy"]

    assert response.headers["cache-control"] == "no-store"
    assert response.json()["hints"] == []
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"\*|http|unsafe", policy)


def test_concurrent_readers_get_different_cases(client):
    def get_first_case_number(reader):
        response = client.post("api/next", json={"grant": "heart-1", "reader": reader})
        return response.json()["upcoming"][0]

    assert [get_first_case_number(reader) for reader in ("a", "b", "A")] == [1, 2, 1]


def test_last_case_goes_to_one_reader_and_later_answer_changes_nothing(site, client):
    def post_as_reader(path, reader, **body):
        return client.post(f"api/{path}", json={"grant": "heart-1", "reader": reader} | body)

    site.record_answers(dict.fromkeys(range(2, 31), "no"))
    assert [post_as_reader("next", reader).json()["upcoming"] for reader in "ab"] == [[1], []]
    post_as_reader("release", "a", number=1)
    assert [post_as_reader("next", reader).json()["upcoming"] for reader in "ba"] == [[1], []]
    expire_leases(site)
    assert post_as_reader("next", "a").json()["upcoming"] == [1]

    attempts = [("a", "yes"), ("a", "yes"), ("b", "no"), ("a", "no")]
    responses = [
        post_as_reader("answer", reader, number=1, label=label) for reader, label in attempts
    ]
    assert [response.status_code for response in responses] == [200, 200, 409, 409]
    assert responses[2].json() == {"error": "Case 1 was already answered by a."}
    assert site.get_reviewed_labels()["001"] == "yes"


def test_unreadable_file_refuses_answer_and_only_log_has_its_path(tmp_path, caplog):
    site = create_image_site(tmp_path)
    with serve_review_page(site) as url, create_client(url) as client:
        client.post("api/next", json={"grant": "heart-1", "reader": "a"}).raise_for_status()
        (tmp_path / "scans" / "no" / "healthy-1.png").write_bytes(b"damaged")
        responses = [client.post("api/answer", json=ANSWER_BODY)]
    with serve_review_page(site) as url, create_client(url) as client:
        responses.append(client.post("api/answer", json=ANSWER_BODY))

    for response in responses:
        assert "cannot be read" in response.json()["error"]
        assert "healthy" not in response.text
    assert caplog.text.count("healthy-1.png") == 2
    assert site.describe_grant()["unread"] == 2


def test_concurrent_answers_are_all_saved(site, client):
    def post_answer(number):
        return client.post("api/answer", json=ANSWER_BODY | {"number": number}).status_code

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(post_answer, range(1, 31))) == {200}
    assert (len(site.get_reviewed_labels()), site.describe_grant()["charged"]) == (30, 30)


def test_port_in_use_raises_conflict_error_with_port(site, client):
    with pytest.raises(ConflictError, match=f"cannot use port {client.base_url.port}"):
        site.run_command("review", "--port", client.base_url.port, "--no-browser")


def test_command_listens_on_loopback_and_answer_survives_sigkill(site):
    program = [sys.executable, "-c", "from fedmend_agent.cli import main; main()"]
    arguments = ["review", "--no-browser", "--home", site.site_directory.path]
    with subprocess.Popen([*program, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            connections = psutil.Process(process.pid).net_connections()
            local_addresses = [tuple(connection.laddr) for connection in connections]
            with create_client(url) as client:
                client.post("api/answer", json=ANSWER_BODY).raise_for_status()
        finally:
            process.send_signal(signal.SIGKILL)

    assert local_addresses == [("127.0.0.1", urlsplit(url).port)]
    assert site.get_reviewed_labels() == {"001": "yes"}
