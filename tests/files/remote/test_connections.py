"""Rate limits, signed redirects, certificates and proxies."""

import os
import shutil
import ssl
import subprocess
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

import dltensor
from dltensor.files.remote import base
from helpers import assert_holds, run_python
from servers import serving

pytestmark = pytest.mark.usefixtures("model")

TRUST_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@pytest.fixture
def clock(monkeypatch):
    """A clock for the retries, which moves only by sleeping."""
    clock = SimpleNamespace(now=0.0, time=base.time.time)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(base, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("status", "header", "value"),
    [
        (429, "Retry-After", "300"),
        (503, "Retry-After", "20"),
        (429, "Retry-After", "a date"),
        (429, "RateLimit", '"api";r=5;t=5000, "resolvers";r=0;t=300'),
    ],
)
def test_a_stated_wait_is_kept(status, header, value, web, model, clock, caplog):
    web.fault_headers = {header: value.replace("a date", formatdate(clock.time() + 300))}
    web.fault = lambda number: status if clock.now < 200 else None
    assert_holds(f"{web.url}/model.safetensors", model)
    assert 200 <= clock.now <= 300
    assert f"answered {status}" in caplog.text


def test_a_wait_holds_back_other_requests(clock, caplog):
    pause = base.Pause()
    for wait_s in (30, 20):
        pause.extend(base.TransientError("busy", wait_s), "url")
    assert base.retried(clock.monotonic, "read", "url", pause) == 30
    assert caplog.messages == ["url: busy; waiting 30 s, as it asks"]


@pytest.mark.parametrize(
    ("value", "words"),
    [("3600", "wait of 3,600 s"), ("400", "wait of 1,200 s"), ("0", "4 attempts"), ("?", "4 att")],
)
def test_waiting_has_an_end(value, words, web, clock):
    web.fault, web.fault_headers = lambda number: 429, {"Retry-After": value}
    with pytest.raises(dltensor.IoError, match=f"429.*{words}"):
        dltensor.open(f"{web.url}/model.safetensors")
    assert clock.now <= base.MOST_WAIT_S


@pytest.mark.parametrize("status", [400, 404, 410, 618])
def test_any_refusal_renews_a_redirect(status, web, model):
    with serving(Path.cwd()) as front:
        front.redirect_to, web.fault = web.url, {5: status}.get
        assert_holds(f"{front.url}/model.safetensors", model)
    assert len(front.requests) == 2


def test_a_refusal_that_outlasts_renewal_is_named(web, refused):
    with serving(Path.cwd()) as front:
        front.redirect_to, web.fault = web.url, lambda number: 400 if number else None
        assert "400" in refused("io", "convert", f"{front.url}/model.safetensors", "out.npz")


def test_an_address_signed_for_one_range_is_exchanged(web, model):
    with serving(Path.cwd()) as front:
        front.redirect_to, front.binds_range = web.url, True
        assert_holds(f"{front.url}/model.safetensors", model)
    assert sum("Range" in headers for _, headers in front.requests) == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("variable", TRUST_VARIABLES)
def test_a_private_issuer_can_be_trusted(variable, model, monkeypatch, refused):
    pytest.importorskip("requests")
    os.mkdir("trusted")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -subj /CN=t "
        "-addext subjectAltName=IP:127.0.0.1 -out trusted/issuer.pem",
        "rehash trusted",
    ):
        subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("trusted/issuer.pem", "key.pem")
    for name in TRUST_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with serving(Path.cwd(), tls=tls) as server:
        url = f"{server.url}/model.safetensors"
        assert variable in refused("io", "inspect", url)
        monkeypatch.setenv(variable, "trusted" if "DIR" in variable else "trusted/issuer.pem")
        assert_holds(url, model)


# What urllib.request does on macOS, with a system that kills any child that asks it.
AS_ON_MACOS = """
import os, sys, urllib.request as u
from dltensor.files.remote import proxies
parent, (proxy, url, how) = os.getpid(), sys.argv[1:]
def system(answer):
    return answer if os.getpid() == parent else os._exit(9)
u.getproxies = lambda: u.getproxies_environment() or system({"http": proxy})
u.proxy_bypass = lambda host: (
    u.proxy_bypass_environment(host) if u.getproxies_environment() else system(how != "proxied")
)
proxies.ASKS_THE_SYSTEM = True
import dltensor
from dltensor.files import isolation
if how == "isolated":
    isolation.is_allowed = True
    sys.exit(print(isolation.isolated(lambda: len(dltensor.open(url)) - 10, url)))
file = dltensor.open(url)
if not os.fork():
    os._exit(file["layers.4.weight"][9].size - 300)
print(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("how", ["proxied", "exempt", "isolated"])
def test_a_child_keeps_the_systems_proxies_without_asking(how, web):
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    with serving(Path.cwd()) as proxy:
        url = f"{web.url}/model.safetensors"
        env["PYTHONWARNINGS"] = "ignore"  # a fetching thread may not have ended yet
        assert run_python(AS_ON_MACOS, proxy.url, url, how, env=env) == "0"
    assert (bool(proxy.requests), bool(web.requests)) == (how == "proxied", how != "proxied")
