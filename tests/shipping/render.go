// Renders a Go template for each chat, with the fields that Ollama gives one. It reads and writes JSON.
package main

import (
	"encoding/json"
	"os"
	"strings"
	"text/template"
)

func main() {
	var given struct {
		Source string
		Chats  []struct {
			System   string
			Messages []struct{ Role, Content string }
		}
	}
	must(json.NewDecoder(os.Stdin).Decode(&given))
	parsed := template.Must(template.New("").Parse(given.Source))
	texts := []string{}
	for _, chat := range given.Chats {
		var text strings.Builder
		must(parsed.Execute(&text, chat))
		texts = append(texts, text.String())
	}
	must(json.NewEncoder(os.Stdout).Encode(texts))
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
