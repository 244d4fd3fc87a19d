"""On a card with float16 and no bfloat16, a model gets float16 unasked only if it survives it."""


def test_text_takes_float16_and_speech_and_pictures_take_it_only_when_asked(children):
    script = """
    from tests.engines import drive

    t4 = {"device": "cuda", "simulate": "arch=7.5"}
    for family, dtype in [("text", "auto"), ("speech", "auto"), ("image", "auto"), ("speech", "float16")]:
        with drive(f"tiny-{family}", t4, dtype=dtype) as driver:
            print(driver.engine.ready.dtype)
    """
    assert children.run(script) == ["torch.float16", "torch.float32", "torch.float32", "torch.float16"]
