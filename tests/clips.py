"""Tones, and audio files as omnihal and other programs make and read them."""

import io
import wave

import av
import numpy as np

from omnihal.audio.encoding import FORMATS, open_encoder


def tone(seconds, rate=24_000, hertz=440, level=0.5):
    return (level * np.sin(2 * np.pi * hertz / rate * np.arange(round(seconds * rate)))).astype(np.float32)


def pitch(audio, rate=24_000):
    """In hertz, to the nearest 1."""
    size = rate * (len(audio) // rate + 1)
    return np.abs(np.fft.rfft(audio * np.hanning(len(audio)), size)).argmax() * rate / size


def wav_file(raw, rate=24_000, width=2, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(raw)
    return file.getvalue()


def encode(audio, rate, format):
    file = io.BytesIO()
    encoder = open_encoder(file, FORMATS[format], rate)
    encoder.add(audio)
    encoder.finish()
    return file.getvalue()


def recording(audio, rate, muxer, codec, layout="mono", **options):
    """A file with `audio` in every channel."""
    file = io.BytesIO()
    with av.open(file, "w", format=muxer, container_options=options) as container:
        stream = container.add_stream(codec, rate, options={"strict": "experimental"}, layout=layout)
        interleaved = np.repeat(audio, av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(interleaved[None], format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def played(data):
    """The samples of a mono file, and their rate."""
    with av.open(io.BytesIO(data)) as container:
        pieces = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
        audio = np.concatenate(pieces) if pieces else np.zeros(0)
        return audio / 32768 if audio.dtype == np.int16 else audio, container.streams.audio[0].rate
