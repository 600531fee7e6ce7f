{{ include "plimsoll.file" (list . "webhooks.yaml") }}
