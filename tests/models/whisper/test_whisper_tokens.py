"""With real weights in float32, Whisper's greedy tokens are transformers'."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import omnihal
from omnihal.models.whisper.languages import LANGUAGES
from omnihal.models.whisper.spectrogram import log_mel
from tests.spoken import RATE, say, whisper_folder

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

CASES = [
    ("What is the capital of France?", "en-us", {}),
    ("Guten Morgen, wie geht es Ihnen heute? Das Wetter ist sehr schön.", "de", {"timestamps": True}),
    (
        "Buenos días, ¿cómo estás?",
        "es",
        {"language": "es", "translate": True, "prompt": "Good morning, Ana."},
    ),
]


@pytest.fixture(scope="module")
def expected():
    """Each case's language and tokens."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    clips = [say(text, voice)[0] for text, voice, _ in CASES]
    model = WhisperForConditionalGeneration.from_pretrained(whisper_folder()).float().requires_grad_(False)
    processor, config, results = (
        WhisperProcessor.from_pretrained(whisper_folder()),
        model.generation_config,
        [],
    )
    assert sorted(config.lang_to_id, key=config.lang_to_id.get) == [f"<|{c}|>" for c in LANGUAGES][:99]
    for clip, (_, _, options) in zip(clips, CASES, strict=True):
        features = processor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        prompt = options.get("prompt") and processor.get_prompt_ids(options["prompt"], return_tensors="pt")
        ids = model.generate(
            encoder_outputs=model.model.encoder(features),
            language=options.get("language"),
            task="translate" if options.get("translate") else "transcribe",
            return_timestamps=options.get("timestamps", False),
            prompt_ids=prompt,
            force_unique_generate_call=True,
        )[0].tolist()
        _, language, _, *tokens = ids[ids.index(config.decoder_start_token_id) :]
        tokens = [id for id in tokens if id not in (config.no_timestamps_token_id, config.eos_token_id)]
        results.append((processor.decode([language]).strip("<|>"), tokens))
    return results


def test_real_speech_gives_transformers_tokens_alone_and_batched(target, expected):
    settings = {"dtype": "float32", "strict": True, "max_batch": 4, "prefill_chunk": 3000}
    with omnihal.load(whisper_folder(), **target, **settings) as model, ThreadPoolExecutor() as threads:

        def hear(case):
            transcript = model.transcribe(say(*case[:2]), **case[2])
            return transcript.language, [id for segment in transcript.segments for id in segment.tokens]

        assert [hear(case) for case in CASES] == expected
        assert list(threads.map(hear, CASES)) == expected
    assert [language for language, _ in expected] == ["en", "de", "es"]


@pytest.mark.parametrize(("samples", "bands"), [(1, 80), (16_001, 128), (479_900, 80), (480_000, 128)])
def test_the_spectrogram_is_transformers(samples, bands):
    from transformers import WhisperFeatureExtractor

    audio = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
    theirs = WhisperFeatureExtractor(bands)(audio, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(log_mel(audio, 3000, bands), theirs.T, atol=1e-4)
