#!/usr/bin/env bash
# Starts or stops a one-node SLURM for tests. It listens on loopback, and keeps all in one folder.
set -euo pipefail
usage="Usage: $0 start|stop FOLDER"
action=${1:?$usage}
folder=$(realpath -m "${2:?$usage}")
export SLURM_CONF=$folder/slurm.conf

fail() {
  echo "Error: $1" >&2
  exit 1
}

# A pid file may outlive its daemon, and the id may by then be another process's.
alive() {
  [[ -f $folder/run/$1.pid && $(cat "/proc/$(<"$folder/run/$1.pid")/comm" 2>/dev/null) == "$1" ]]
}

check() {
  for program in munged slurmctld slurmd; do
    command -v $program >/dev/null ||
      fail "$program is missing. Run: apt-get install --no-install-recommends slurm-wlm munge"
    ! alive $program || fail "$program is already running from $folder. Stop it first."
  done
  [[ $EUID == 0 ]] || fail "slurmd needs root. Run this in a container."
  # slurmd and srun listen on the address of the machine's name.
  [[ $(getent ahostsv4 "$(hostname)") == 127.* ]] ||
    fail "$(hostname) is not a loopback name. Run this in a container with --hostname localhost."
  [[ ! -e $folder || -O $folder ]] || fail "$folder is another user's. Choose another folder."
}

configure() {
  local host
  host=$(hostname -s)
  cat >"$SLURM_CONF" <<EOF
ClusterName=cardcp
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for its credential to expire.
AuthInfo=socket=$folder/run/munge.sock,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/run/slurmctld.pid
SlurmdPidFile=$folder/run/slurmd.pid
SlurmctldLogFile=$folder/log/slurmctld.log
SlurmdLogFile=$folder/log/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=5
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=debug Nodes=ALL Default=YES
EOF
}

start() {
  check
  mkdir -p "$folder"/{state,spool,log,run}
  configure
  mungekey --create --force --keyfile="$folder/munge.key"
  munged --key-file="$folder/munge.key" --socket="$folder/run/munge.sock" \
    --pid-file="$folder/run/munged.pid" --log-file="$folder/log/munged.log" \
    --seed-file="$folder/run/munge.seed"
  slurmctld -c # forgets the jobs of an earlier start
  slurmd -c
  for _ in {1..30}; do
    if [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; then
      echo "SLURM is up. To use it: export SLURM_CONF=$SLURM_CONF"
      return
    fi
    sleep 1
  done
  stop
  fail "The node did not come up. See $folder/log."
}

stop() {
  if alive slurmctld; then
    scancel --partition=debug || true
    for _ in {1..40}; do [[ -z $(squeue --noheader) ]] && break || sleep 1; done
  fi
  for program in slurmd slurmctld munged; do
    if alive $program; then kill "$(<"$folder/run/$program.pid")"; fi
    for _ in {1..50}; do alive $program 2>/dev/null && sleep 0.2 || break; done
  done
}

case $action in
  start | stop) $action ;;
  *) fail "$usage" ;;
esac
