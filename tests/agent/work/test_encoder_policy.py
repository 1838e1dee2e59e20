import pytest

from fedmend_agent.config import Policy
from tests.support.encoders import WIDTH, save_text_encoder
from tests.support.hospital import make_table_study


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("*",)),
        ({"studies": ["*"]}, ("microsoft/resnet-50",)),
        ({"studies": ["*"], "encoders": ["facebook/*"]}, ("facebook/*",)),
        ({"encoders": []}, ()),
    ],
)
def test_only_approval_or_policy_allows_fetching(settings, expected):
    assert Policy(**settings).get_allowed_encoders() == expected


@pytest.mark.anyio
async def test_study_is_refused_until_site_lists_a_copy(agent_harness, tmp_path, caplog):
    table = save_text_encoder(tmp_path / "encoder") | {"name": "lab/tiny", "revision": "a" * 40}
    data = make_table_study().data
    text_keys = {"text": data.features[0], "features": data.features[1:], "encoder": table}
    spec = make_table_study(data=data.model_dump() | text_keys)
    agent_harness.write_config('[policy]\nencoders = ["other/*"]')
    assert await agent_harness.join_study(spec) == "POLICY"
    assert "may not fetch the encoder 'lab/tiny'" in caplog.text
    agent_harness.write_config(f'encoders = ["{tmp_path / "encoder"}"]\n[policy]\nencoders = []')
    assert await agent_harness.coordinator.receive_response() is True
    reply = await agent_harness.run_task(spec, "train")
    assert reply["weights"].shape == (2 * (len(data.features) + WIDTH),)
