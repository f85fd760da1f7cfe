# shellcheck shell=dash
# The app's own broker is at .100 and another at .101. The test comes in at port 7000, while port 7001 holds L1 back.

for module in /lib/modules/network/*; do insmod "$module"; done
ip link set lo up
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up

echo "l1=$(nsvsm broker get db --broker 10.0.2.100:443 --broker-key /apps/broker.pem 2>&1)"
echo "in-l1=$(nsvsm run /apps/workload --secret db=/apps/broker.pem 2>&1)"
try nowhere keeper
try readable keeper --broker 10.0.2.100:443 --publish 7002/tls
try stranger keeper --broker 10.0.2.101:443
try debug debug --broker 10.0.2.100:443

try keeper keeper --broker 10.0.2.100:443 --publish 10.0.2.15:7000:7000/tls --publish 7002 >keeper.txt &
until nsvsm container list | grep -q 'keeper *running' || [ -s keeper.txt ]; do sleep 0.2; done
echo 'a line that only L1 has' | tr '[:lower:]' '[:upper:]' >decoy
nc -l -p 7001 -e sh -c 'echo; read -r _'
search_guest keeper
until [ -s numbers ] || [ -s keeper.txt ]; do nc 127.0.0.1 7002 </dev/null >numbers; done
echo "numbers=$(tail -n 1 numbers)"
wait
cat keeper.txt
