set -euo pipefail

sqlite3 -json :memory: '.import --csv orders.csv orders' "
    SELECT region, count(*) AS orders, printf('%.2f', sum(amount)) AS total
    FROM orders GROUP BY region ORDER BY sum(amount) DESC" |
    # To Slack, the characters that are escaped here would be markup, such as a mention of everyone.
    jq --slurp --arg day "$MIDWATCH_DATE" '
        def escaped: gsub("&"; "&amp;") | gsub("<"; "&lt;") | gsub(">"; "&gt;");
        [add // [] | .[] | "\(.region | escaped): $\(.total) (\(.orders))"]
        | {text: (["*Sales as of \($day)*"] + . | join("\n"))}' |
    curl --fail-with-body --silent --show-error --json @- "$SLACK_WEBHOOK_URL"
