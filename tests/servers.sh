# Throw-away database servers on free loopback ports. Sourced by tests/run and tests/bench.
#
# Each start_* function exports the server's URL. Everything stops, and its files go, when the script exits.
# Syncing is off unless the caller sets durable=1.

durable=${durable:-0}
server_pids=()
scratch=$(mktemp -d "${TMPDIR:-/tmp}/rescind-servers.XXXXXX")
chmod 755 "$scratch"

if [ "$(id -u)" = 0 ]; then
  # PostgreSQL refuses to run as root, and `nobody` can't read root's home.
  unprivileged=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
  privileged=(env)
  tools=${TEST_TOOLS:-/var/cache/rescind-tests}
else
  unprivileged=(env)
  privileged=(sudo)
  tools=${TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/rescind-tests}
fi
PATH=$PATH:/usr/sbin

stop_servers() {
  # To all four, QUIT means "stop now".
  if [ ${#server_pids[@]} -gt 0 ]; then
    kill -QUIT "${server_pids[@]}" 2>/dev/null || true
    wait "${server_pids[@]}" 2>/dev/null || true
  fi
  rm -rf "$scratch"
}
trap stop_servers EXIT
trap 'exit 130' INT TERM

say() { echo "==> $*" >&2; }
fail() { echo "error: $*" >&2; exit 1; }

# quietly COMMAND...: shows the output only if the command fails.
quietly() {
  local output
  output=$("$@" 2>&1) || fail "$* failed:"$'\n'"$output"
}

# need PROGRAM DEBIAN_PACKAGE...
need() {
  local program=$1
  shift
  command -v "$program" >/dev/null && return
  command -v apt-get >/dev/null || fail "$program is not on PATH; install it (on Debian: $*)"
  say "installing $*"
  [ -n "${apt_updated:-}" ] || quietly "${privileged[@]}" apt-get update
  apt_updated=1
  quietly "${privileged[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}

# from_conda PACKAGE PROGRAM: installs into $tools/PACKAGE. False where there is no micromamba.
from_conda() {
  [ -x "$tools/$1/bin/$2" ] && return
  command -v micromamba >/dev/null || return 1
  say "installing $1 from conda-forge into $tools"
  quietly micromamba create -y -p "$tools/$1" -c conda-forge "$1"
}

need_browser_tools() {
  need npm npm
  [ tests/browser/node_modules -nt tests/browser/package-lock.json ] || quietly npm ci --prefix tests/browser
}

listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# Below the range that the kernel gives to outgoing connections.
free_port() {
  local port
  while port=$((10000 + RANDOM % 10000)) && listening "$port"; do :; done
  echo "$port"
}

# launch NAME READY_TEXT COMMAND...: runs a server, and returns once its log says that it is ready.
launch() {
  local name=$1 ready=$2 log=$scratch/$1.log
  shift 2
  : >"$log"
  (cd "$scratch" && exec "$@") >>"$log" 2>&1 </dev/null &
  server_pids+=($!)
  for _ in $(seq 1200); do
    grep -q "$ready" "$log" && return
    kill -0 $! 2>/dev/null || break
    sleep 0.1
  done
  fail "$name did not start:"$'\n'"$(tail -n 20 "$log")"
}

# run_postgres VARIABLE BIN_FOLDER
run_postgres() {
  local data=$scratch/$1 port options=()
  port=$(free_port)
  [ "$durable" = 1 ] || options=(-c fsync=off -c full_page_writes=off)
  say "starting $("$2/postgres" --version)"
  mkdir "$data"
  [ "$(id -u)" != 0 ] || chown nobody "$data"
  quietly env -C "$scratch" "${unprivileged[@]}" "$2/initdb" -D "$data" -U postgres -A trust -E UTF8 --locale C.UTF-8 --no-sync
  need openssl openssl
  quietly env -C "$data" "${unprivileged[@]}" openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
    -subj /CN=localhost -keyout server.key -out server.crt
  launch "$1" "ready to accept connections" "${unprivileged[@]}" "$2/postgres" -D "$data" -p "$port" \
    -c listen_addresses=127.0.0.1 -c unix_socket_directories="$data" -c max_connections=400 -c ssl=on "${options[@]}"
  export "$1=postgres://postgres@127.0.0.1:$port/postgres"
}

# run_mysql VARIABLE PROGRAM OPTION...: for MariaDB too. The data folder is already set up.
run_mysql() {
  local variable=$1 program=$2 port options=()
  shift 2
  port=$(free_port)
  [ "$durable" = 1 ] || options=(--innodb-flush-log-at-trx-commit=0 --innodb-doublewrite=0 --innodb-flush-method=nosync
    --loose-debug-no-sync)
  launch "$variable" "ready for connections" "$program" --no-defaults --user="$(id -un)" \
    --datadir="$scratch/$variable" --socket="$scratch/$variable.sock" --bind-address=127.0.0.1 --port="$port" \
    --character-set-server=utf8mb4 --max-allowed-packet=256M --max-connections=400 --skip-log-bin "${options[@]}" "$@"
  export "$variable=mysql://root@127.0.0.1:$port/mysql"
}

postgres_folder() {
  local folder
  for folder in /usr/lib/postgresql/*/bin; do
    [ -x "$folder/initdb" ] && break
  done
  if [ ! -x "$folder/initdb" ]; then
    need initdb postgresql
    folder=$(dirname "$(command -v initdb || ls /usr/lib/postgresql/*/bin/initdb)")
  fi
  echo "$folder"
}

start_postgres() {
  local folder
  folder=$(postgres_folder)
  run_postgres TEST_POSTGRES "$folder"
}

start_newest_postgres() {
  from_conda postgresql initdb || return 0
  run_postgres TEST_NEWEST_POSTGRES "$tools/postgresql/bin"
}

start_mariadb() {
  need mariadbd mariadb-server-core mariadb-client-core
  say "starting $(mariadbd --version)"
  quietly mariadb-install-db --no-defaults --user="$(id -un)" --datadir="$scratch/TEST_MARIADB" \
    --auth-root-authentication-method=normal --skip-test-db --force
  run_mysql TEST_MARIADB mariadbd
}

start_mysql() {
  from_conda mysql-server mysqld || return 0
  local program=$tools/mysql-server/bin/mysqld
  say "starting $("$program" --version)"
  quietly "$program" --no-defaults --initialize-insecure --user="$(id -un)" --datadir="$scratch/TEST_MYSQL" \
    --innodb-flush-method=nosync
  run_mysql TEST_MYSQL "$program" --mysqlx=off
}
