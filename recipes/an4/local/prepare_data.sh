#!/usr/bin/env bash
# Usage: prepare_data.sh AN4 DIR. Writes lexicon.txt, lm.arpa, and the sets train and test, each as a
# data directory and as a manifest.
set -euo pipefail
export LC_ALL=C
out=$2

for name in an4.{dic,lm} an4_{train,test}.{fileids,transcription}; do
  if [ ! -f "$1/etc/$name" ]; then
    echo "$1: there is no etc/$name; --corpus must be AN4's top directory" >&2
    exit 2
  fi
done
corpus=$(cd "$1" && pwd -P)
export corpus

# Writes standard input to a file, whole or not at all.
put() {
  mkdir -p "$(dirname "$1")"
  cat >"$1.$$"
  mv "$1.$$" "$1"
}

# The file an406-fcaw-b is the utterance fcaw-an406-b, so that ids sort by speaker.
id='function id(name, part) { split(name, part, "-"); return part[2] "-" part[1] "-" part[3] }
    { sub(/\r$/, "") }'
for set in train test; do
  awk "$id"' NF { n = split($1, path, "/")
      print id(path[n]), ENVIRON["corpus"] "/wav/" $1 ".wav" }' "$corpus/etc/an4_$set.fileids" |
    sort | put "$out/$set/wav.scp"
  awk "$id"' NF { name = $NF; gsub(/[()]/, "", name); line = id(name)
      for (i = 1; i < NF; i++) if ($i !~ /^<\/?s>$/) line = line " " $i
      print line }' "$corpus/etc/an4_$set.transcription" | sort | put "$out/$set/text"
  awk '{ split($1, part, "-"); print $1, part[1] }' "$out/$set/wav.scp" | put "$out/$set/utt2spk"
  awk 'function json(text) { gsub(/[\\"]/, "\\\\&", text); return "\"" text "\"" }
    { key = $1; sub(/^[^ ]* ?/, "") }
    NR == FNR { words[key] = $0; next }
    { split(key, part, "-")
      print "{\"id\": " json(key) ", \"speaker\": " json(part[1]) ", \"audio_filepath\": " json($0) \
        ", \"text\": " json(words[key]) "}" }' "$out/$set/text" "$out/$set/wav.scp" |
    put "$out/$set.jsonl"
done
put "$out/lexicon.txt" <"$corpus/etc/an4.dic"
put "$out/lm.arpa" <"$corpus/etc/an4.lm"
