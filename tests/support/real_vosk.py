"""Vosk itself, in a process of its own: its OpenFst and kaldifst's deadlock in one."""

import json
import subprocess
import sys
from importlib.util import find_spec

from tests.support.requirements import missing

_PROGRAM = """
import json, sys
import soundfile, vosk

vosk.SetLogLevel(-1)
model = vosk.Model(sys.argv[1])
for path in sys.argv[2:]:
    samples, rate = soundfile.read(path, dtype="int16")
    recognizer = vosk.KaldiRecognizer(model, rate)
    recognizer.SetWords(True)
    results = []
    for start in range(0, len(samples), rate // 5):
        if recognizer.AcceptWaveform(samples[start : start + rate // 5].tobytes()):
            results.append(recognizer.Result())
    results.append(recognizer.FinalResult())
    print(json.dumps([word for text in results for word in json.loads(text).get("result", [])]))
"""


def vosk_results(model, recordings):
    """Return each audio file's words, as dictionaries with `word`, `start`, `end` and `conf`."""
    if not find_spec("vosk"):
        missing("needs the package vosk")
    command = [sys.executable, "-c", _PROGRAM, model, *recordings]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def vosk_words(model, recordings):
    """Return the words that Vosk finds in each audio file, each with a recogniser of its own."""
    return [[word["word"] for word in words] for words in vosk_results(model, recordings)]
