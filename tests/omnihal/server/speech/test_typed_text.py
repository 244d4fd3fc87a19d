"""Text and languages as people type them, over HTTP."""


def test_wrapped_text_and_a_language_tag_give_the_clean_requests_speech(custom_voice_server):
    def speech(text, language):
        body = {"input": text, "language": language, "seed": 1, "max_frames": 3}
        return custom_voice_server.http.post("/v1/audio/speech", json=body).raise_for_status().content

    clean = speech("The ferry leaves the harbour.", "english")
    assert speech("The\u00a0fer\u00adry leaves\r\nthe har-\r\nbour.", "en-US") == clean
