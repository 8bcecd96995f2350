"""What counts as a secret. In each example the secret stands between « and »."""

import re

import pytest

from trainlint.masking import mask, masked
from trainlint.model import Remedy, Replace, Span

HUB = "hf_" + "aB3" * 11 + "c"
HEX = "0123456789abcdef0123456789abcdef01234567"

SECRETS = [
    f"see «{HUB}».",
    f"x_«{HUB}»",
    f"«{'ghp_' + 'a1' * 18}» and «{'sk-proj-' + 'Zz9' * 12}» and «{'AKIA' + 'A1' * 8}»",
    f"export WANDB_API_KEY=«{HEX}»",
    "DB_PASSWORD=«my_secret» python train.py",
    "export HF_TOKEN='«two words»' # mine",
    "HF_TOKEN ?= «plainword»",
    "X=${HF_TOKEN:-«plainword»}",
    f"MY_SERVICE_KEY=«{HEX}»",
    "train.py --hub_token «plainword» --lr 1",
    "train.py --password=«plainword» --default=three",
    "train.py --api-key=«plainword» --token «a1b2c3d4e5»",
    "train.py --password \\\n  «plainword»",
    "Command '['python', '--hub_token', '«plainword»']' failed",
    'load(name, use_auth_token="«plainword»", revision="main")',
    'os.environ["WANDB_API_KEY"] = "«plainword»"',
    'os.getenv("HF_TOKEN", "«plainword»")',
    'api_key: Optional[str] = "«plainword»"',
    'api_key: str = field(default="«plainword»")',
    'parser.add_argument("--api_key", type=str, default="«plainword»")',
    f'wandb.login(key="«{HEX}»")',
    f"wandb login --relogin «{HEX}»",
    "hub_token: «plainword»  # mine",
    '{"clientSecret": "«a\\"b c»", "stage": 3}',
    '"login(hf_token=\\"«plainword»\\")\\n",',
    "db.password=«hunter2» lr=1",
    "https://ci:«p@ss:word»@example.org/a@b",
    f"https://«{HEX}»@example.org/repo",
    "https://example.org/ds.json?sig=«a1B2c3D4e5%3D»&se=2030",
    "curl -u me:«hunter2» -H 'Authorization: Bearer «a1b2c3d4e5»'",
    'password = "«never closed»',
    "HF_TOKEN_WRITE=«plainword» HF_TOKEN2=«plainword» API_KEY_PROD=«plainword» HF_READ_TOKEN=«word» DB_PW=«hunter2»",
    'load(name, token="«plainword»")',
    "MY_TOKEN=«plainword» huggingface-cli login --token «plainword»",
    f"--key «{HEX}» auth=«abcdefgh1234»",
    "ARGS=(\n  --hub_token\n  «plainword» --lr 1\n)",
    'HF_TOKEN = """«plainword»"""',
    "https://example.org/a?X-Amz-Signature=«a1B2c3D4e5»&X-Amz-Date=2030",
    "machine example.org login me password «hunter2»",
    "aws configure set aws_secret_access_key «a/b+c/d»",
    "%env WANDB_API_KEY «plainword»",
    f"password=«{'password=' * 7000}»",
]
ORDINARY = [
    "--tokenizer meta-llama/Llama-2-7b-hf --max_tokens 4096 --token_dropout 0.125 --max_token 131072",
    'pad_token="<|finetune_right_pad_id|>", eos_token="<|im_end|>", unk_token="[UNK]", token="hello"',
    "tokenizer.pad_token = tokenizer.eos_token",
    "load(use_auth_token=True, token=args.hub_token, api_key=api_key, hub_token=None)",
    'load(hf_token=os.environ["HF_TOKEN"], password=getpass())',
    'HF_TOKEN = os.getenv("HF_TOKEN")',
    "password: bool, token: StreamedOutputToken, secret = (given or default)",
    "hub_token: Optional[str] = None",
    f'key="{HEX}", revision="{HEX}", CACHE_KEY={HEX} "fingerprint": "{HEX[:32]}"',
    "flash_attn_func(query, key=key_states, past_key_value=cache1a2b3c4d)",
    "MODEL_KEY=llama3-8b TOKEN_FILE=/run/token PWD=/home/a1b2c3d4e5 forward_pass=second",
    'for name in ("HF_TOKEN", "HF_HOME", "api_key", "model_name"):',
    "--hub_token $HF_TOKEN --api_key ${KEY} --password --lr 1 https://ci:$HF_TOKEN@example.org",
    "usage: train.py [--hub_token HUB_TOKEN]",
    "HfArgumentParser does not accept `--hub_token` in this release",
    "syntax error near unexpected token: newline",
    "git+ssh://git@example.org:22/a.git tcp://localhost:29500 https://example.org:8080/a@b",
    "MAX_TOKEN=13107200 PAD_TOKEN=endoftext HF_TOKEN_PATH=/run/token FIRST_PASS=training --key input_ids",
    "train.py --use_auth_token\necho done",
    "hf_hub_download sk-learn-is-not-a-token-at-all",
]


@pytest.mark.parametrize("example", SECRETS, ids=lambda example: example[:80])
def test_a_secret_is_masked_in_place(example):
    expected = re.sub("«(.*?)»", lambda match: "*" * len(match[1]), example)
    assert mask(re.sub("[«»]", "", example)) == expected == mask(expected)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_kept(text):
    assert mask(text) == text


def test_data_is_masked_by_its_keys_too():
    assert masked({"a": [HUB, 1], "password": "word"}) == {"a": ["*" * len(HUB), 1], "password": "****"}


def test_no_edit_holds_masked_text():
    clean, secret = (Remedy("edit", (), edits=(Replace(Span("/a"), text),)) for text in ("--lr 1", f"--x {HUB}"))
    assert masked((clean, secret)) == (clean, Remedy("edit", ()))
