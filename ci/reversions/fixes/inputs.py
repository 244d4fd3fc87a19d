"""Fixes in the reading of checkpoints, adapters, prompts and photos."""

from ci.reversions.fix import Fix

_REQUESTS, _LORA = "tests/models/test_image_requests.py", "tests/runtime/test_lora.py"

FIXES: tuple[Fix, ...] = (
    Fix(
        14,
        "a photo's rows are keyed by its pixels",
        "models/sensenova/inputs.py",
        "hashlib.sha256(pixels.data)",
        "hashlib.sha256(str(pixels.shape).encode())",
        "tests/runtime/test_iterative_stage.py::test_two_images_of_one_size_share_no_page",
    ),
    Fix(
        14,
        "the same pixels in another shape have other keys",
        "runtime/rows.py",
        "[self.keys, self.positions, ",
        "[self.keys, ",
        f"{_REQUESTS}::test_a_page_of_a_photo_is_keyed_by_its_last_pixel_and_by_its_shape",
    ),
    Fix(
        14,
        "a cloned voice's vector is part of the key",
        "runtime/rows.py",
        "hashlib.blake2b(vector.tobytes(), ",
        "hashlib.blake2b(str(vector.shape).encode(), ",
        "tests/models/test_voice_goldens.py::test_the_prefix_cache_tells_two_speakers_of_one_text_apart",
    ),
    Fix(
        27,
        "every guidance branch's pages are counted up front",
        "models/sensenova/front_end.py",
        "if lengths[0] + others >= (pool :=",
        "if lengths[0] >= (pool :=",
        f"{_REQUESTS}::test_what_outgrows_the_context_or_the_pool_is_refused_and_a_thought_gets_what_is_left",
    ),
    Fix(
        27,
        "photos are refused by their headers, before any is decoded",
        "models/sensenova/inputs.py",
        "pixels := sum(",
        "pixels := max(",
        f"{_REQUESTS}::test_no_photo_is_decoded_until_all_have_passed_their_headers",
    ),
    Fix(
        29,
        "an adapter's tensor that matches no weight fails the load",
        "runtime/weights.py",
        "self.adapter.check_all_landed(self.taken)",
        "pass",
        f"{_LORA}::test_a_wrong_tensor_is_named_before_the_weights_are_read",
    ),
    Fix(
        29,
        "each rank merges its own rows of the adapter",
        "runtime/lora.py",
        "(up[cut.slices], down)",
        "(up[: cut.stop - cut.start], down)",
        f"{_LORA}::test_every_projection_is_merged_whole_and_in_shards",
    ),
    Fix(
        29,
        "PEFT's scale comes from its config",
        "runtime/lora.py",
        "scales.get(name, pair.scale)",
        "pair.scale",
        f"{_LORA}::test_pefts_scales_follow_its_config",
    ),
)
